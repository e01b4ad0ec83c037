/* RAdam (Liu et al., 2020): momentum alone until the second moment's variance is tractable. */
#pragma once

#include "rules/rule.h"

FO_OPTIONS(radam, beta1, beta2, eps);
FO_STATES(radam, exp_avg, exp_avg_sq);
FO_RULE(radam, FO_DIVISOR(radam, exp_avg_sq));

typedef struct {
    fo_decay first, second;
    real step_size, eps;
    bool adaptive;
} radam_coefficients;

FO_INLINE void radam_prepare(radam_coefficients *c, const radam_options *o, fo_progress *at) {
    const double correction = bias_correction(o->beta2, at->step);
    const double limit = 2 / (1 - o->beta2) - 1;
    const double rho = limit - 2 * at->step * pow(o->beta2, at->step) / correction;
    const double rectifier = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho);
    c->first = decay_by(o->beta1);
    c->second = decay_by(o->beta2);
    c->adaptive = rho > 5;
    c->step_size = at->lr / bias_correction(o->beta1, at->step) *
                   (c->adaptive ? sqrt(rectifier * correction) : 1);
    c->eps = o->eps;
}

FO_INLINE void radam_update(const radam_coefficients *c, vec *param, vec grad, radam_state *s) {
    s->exp_avg = decayed(c->first, s->exp_avg, grad);
    s->exp_avg_sq = decayed_square(c->second, s->exp_avg_sq, grad);
    const vec step = c->step_size * s->exp_avg;
    *param -= c->adaptive ? step / (vec_sqrt(s->exp_avg_sq) + c->eps) : step;
}
