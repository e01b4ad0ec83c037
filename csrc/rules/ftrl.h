/* FTRL-Proximal (McMahan et al., 2013), in Keras's form. The weight is a function of the state. */
#pragma once

#include "rules/rule.h"

FO_OPTIONS(ftrl, lr_power, l1, l2, l2_shrinkage, beta);
FO_STATES(ftrl, accumulator, linear);
FO_RULE(ftrl, FO_DIVISOR(ftrl, accumulator),
        FO_ABOUT(ftrl, accumulator).start_key = "initial_accumulator_value",
        FO_ABOUT(ftrl, linear).least_precision = FO_AS_THE_WEIGHTS);

typedef struct {
    real inverse_lr, exponent, l1, ridge, shrinkage;
} ftrl_coefficients;

FO_INLINE void ftrl_prepare(ftrl_coefficients *c, const ftrl_options *o, fo_progress *at) {
    c->inverse_lr = at->lr == 0 ? 0 : 1 / at->lr;
    c->exponent = -o->lr_power;
    c->l1 = o->l1;
    c->ridge = 2 * o->l2 + (at->lr == 0 ? 0 : o->beta / at->lr);
    c->shrinkage = 2 * o->l2_shrinkage;
}

FO_INLINE vec ftrl_curvature(const ftrl_coefficients *c, vec accumulator) {
    return c->inverse_lr *
           (c->exponent == (real)0.5 ? vec_sqrt(accumulator) : vec_pow(accumulator, c->exponent));
}

FO_INLINE void ftrl_update(const ftrl_coefficients *c, vec *param, vec grad, ftrl_state *s) {
    if (c->inverse_lr == 0) return; /* the formula divides by lr, and warm-ups start at 0 */
    const vec before = ftrl_curvature(c, s->accumulator);
    s->accumulator += grad * grad;
    const vec after = ftrl_curvature(c, s->accumulator);
    s->linear += grad + c->shrinkage * *param - (after - before) * *param;
    const vec excess = vec_clamp(s->linear, -c->l1, c->l1) - s->linear;
    *param = vec_select(excess == 0, excess, excess / (after + c->ridge)); /* not 0 / 0 */
}
