/* Adan (Xie et al., 2022), in timm's form: Nesterov momentum from the change of the gradient. */
#pragma once

#include "rules/caution.h"

/* Decay divides after the step, or with `no_prox` multiplies before it. `step` is the group's. */
FO_OPTIONS(adan, beta1, beta2, beta3, eps, no_prox, step_is_counted, step);
FO_STATES(adan, exp_avg, exp_avg_sq, exp_avg_diff, neg_pre_grad);
/* Two gradients may differ by less than int8's rounding of one. */
#define ADAN_TRAITS                                             \
    FO_CARRIES_FROM(adan, step) | FO_DIVISOR(adan, exp_avg_sq), \
        FO_ABOUT(adan, neg_pre_grad).least_precision = FO_16_BITS
FO_RULE(adan, ADAN_TRAITS);
FO_VARIANT(cautious_adan, adan, ADAN_TRAITS);

typedef struct {
    fo_decay first, change, second;
    real step_size, change_step_size, root_correction, eps, shrink, gain;
    bool starts;
} adan_coefficients, cautious_adan_coefficients;

FO_INLINE void adan_carry(adan_options *o, const fo_progress *at) {
    if (o->step_is_counted == 0) o->step += 1;
}

FO_INLINE void adan_prepare(adan_coefficients *c, const adan_options *before, fo_progress *at) {
    adan_options o = *before;
    adan_carry(&o, at);
    c->first = decay_by(o.beta1);
    c->change = decay_by(o.beta2);
    c->second = decay_by(o.beta3);
    c->step_size = at->lr / bias_correction(o.beta1, o.step);
    c->change_step_size = at->lr * o.beta2 / bias_correction(o.beta2, o.step);
    c->root_correction = 1 / sqrt(bias_correction(o.beta3, o.step));
    c->eps = o.eps;
    c->starts = at->step == 1 || o.step == 1;
    c->shrink = o.no_prox != 0 ? 1 : 1 / (1 + at->lr * at->decay);
    if (o.no_prox == 0) at->decay = 0;
}

/* `momentum` is the new `exp_avg`, or what caution leaves of it. */
FO_INLINE void adan_step(const adan_coefficients *c, vec *param, vec grad, vec momentum,
                         adan_state *s) {
    const vec change = c->starts ? vec_splat(0) : grad + s->neg_pre_grad;
    s->neg_pre_grad = -grad;
    s->exp_avg_diff = decayed(c->change, s->exp_avg_diff, change);
    s->exp_avg_sq = decayed_square(c->second, s->exp_avg_sq, grad + c->change.keep * change);
    *param -= (c->step_size * momentum + c->change_step_size * s->exp_avg_diff) /
              (vec_sqrt(s->exp_avg_sq) * c->root_correction + c->eps);
    *param *= c->shrink;
}

FO_INLINE void adan_update(const adan_coefficients *c, vec *param, vec grad, adan_state *s) {
    s->exp_avg = decayed(c->first, s->exp_avg, grad);
    adan_step(c, param, grad, s->exp_avg, s);
}

FO_INLINE void cautious_adan_carry(adan_options *o, const fo_progress *at) { adan_carry(o, at); }

FO_INLINE void cautious_adan_prepare(adan_coefficients *c, const adan_options *o, fo_progress *at) {
    adan_prepare(c, o, at);
    at->measured = FO_STATE_BIT(adan, exp_avg);
}

FO_INLINE void cautious_adan_measure(const adan_coefficients *c, vec param, vec grad, adan_state *s,
                                     vec_sums *sums) {
    count_agreement(sums, decayed(c->first, s->exp_avg, grad), grad);
}

FO_INLINE void cautious_adan_conclude(adan_coefficients *c, const adan_options *o, fo_progress *at,
                                      const fo_sums *sums, double size) {
    c->gain = caution_gain(sums);
}

FO_INLINE void cautious_adan_update(const adan_coefficients *c, vec *param, vec grad,
                                    adan_state *s) {
    s->exp_avg = decayed(c->first, s->exp_avg, grad);
    adan_step(c, param, grad, with_caution(c->gain, s->exp_avg, grad), s);
}
