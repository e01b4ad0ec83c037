/* Adamax (Kingma and Ba, 2015): Adam with the infinity norm. */
#pragma once

#include "rules/rule.h"

FO_OPTIONS(adamax, beta1, beta2, eps, eps_outside_max);
FO_STATES(adamax, exp_avg, exp_inf);
FO_RULE(adamax, FO_DIVISOR(adamax, exp_inf),
        /* Its divisor is no square, so in int8 it would reach far below the smallest momentum. */
        FO_ABOUT(adamax, exp_avg).least_precision = FO_16_BITS);

typedef struct {
    fo_decay first;
    real beta2, step_size, eps_inside, eps_outside;
} adamax_coefficients;

FO_INLINE void adamax_prepare(adamax_coefficients *c, const adamax_options *o, fo_progress *at) {
    c->first = decay_by(o->beta1);
    c->beta2 = o->beta2;
    c->step_size = at->lr / bias_correction(o->beta1, at->step);
    c->eps_inside = o->eps_outside_max != 0 ? 0 : o->eps;
    c->eps_outside = o->eps_outside_max != 0 ? o->eps : 0;
}

FO_INLINE void adamax_update(const adamax_coefficients *c, vec *param, vec grad, adamax_state *s) {
    s->exp_avg = decayed(c->first, s->exp_avg, grad);
    s->exp_inf = vec_max(c->beta2 * s->exp_inf, vec_abs(grad) + c->eps_inside);
    *param -= c->step_size * s->exp_avg / (s->exp_inf + c->eps_outside);
}
