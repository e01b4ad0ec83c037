/* NAdam (Dozat, 2016): Adam with Nesterov momentum on a warming schedule. */
#pragma once

#include "rules/rule.h"

FO_OPTIONS(nadam, beta1, beta2, eps, momentum_decay);
FO_STATES(nadam, exp_avg, exp_avg_sq);
FO_RULE(nadam, FO_DIVISOR(nadam, exp_avg_sq), .scalars = {"mu_product"},
        .operand[FO_SCALAR].start = 1);

typedef struct {
    fo_decay first, second;
    real grad_weight, momentum_weight, root_correction, eps;
} nadam_coefficients;

FO_INLINE double nadam_momentum(const nadam_options *o, double step) {
    return o->beta1 * (1 - 0.5 * pow(0.96, step * o->momentum_decay));
}

FO_INLINE void nadam_prepare(nadam_coefficients *c, const nadam_options *o, fo_progress *at) {
    const double mu = nadam_momentum(o, at->step), mu_next = nadam_momentum(o, at->step + 1);
    const double product = at->scalar[0] = as_stored(at, at->scalar[0] * as_stored(at, mu));
    c->first = decay_by(o->beta1);
    c->second = decay_by(o->beta2);
    c->grad_weight = at->lr * (1 - mu) / (1 - product);
    c->momentum_weight = at->lr * mu_next / (1 - product * mu_next);
    c->root_correction = 1 / sqrt(bias_correction(o->beta2, at->step));
    c->eps = o->eps;
}

FO_INLINE void nadam_update(const nadam_coefficients *c, vec *param, vec grad, nadam_state *s) {
    s->exp_avg = decayed(c->first, s->exp_avg, grad);
    s->exp_avg_sq = decayed_square(c->second, s->exp_avg_sq, grad);
    *param -= (c->grad_weight * grad + c->momentum_weight * s->exp_avg) /
              (vec_sqrt(s->exp_avg_sq) * c->root_correction + c->eps);
}
