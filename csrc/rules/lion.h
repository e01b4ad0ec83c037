/* Lion (Chen et al., 2023): the sign of a blend of momentum and gradient. */
#pragma once

#include "rules/caution.h"

FO_OPTIONS(lion, beta1, beta2);
FO_STATES(lion, exp_avg);
FO_RULE(lion, 0);
FO_VARIANT(cautious_lion, lion, 0);

typedef struct {
    fo_decay blend, momentum;
    real lr;
} lion_coefficients;

FO_INLINE void lion_prepare(lion_coefficients *c, const lion_options *o, fo_progress *at) {
    c->blend = decay_by(o->beta1);
    c->momentum = decay_by(o->beta2);
    c->lr = at->lr;
}

FO_INLINE vec lion_direction(const lion_coefficients *c, vec grad, lion_state *s) {
    const vec blend = decayed(c->blend, s->exp_avg, grad);
    s->exp_avg = decayed(c->momentum, s->exp_avg, grad);
    /* A NaN in the momentum never leaves. Its sign would be 0, and freeze the weight in silence. */
    return vec_select(blend != blend, blend, vec_sign(blend));
}

FO_INLINE void lion_update(const lion_coefficients *c, vec *param, vec grad, lion_state *s) {
    *param -= c->lr * lion_direction(c, grad, s);
}

typedef struct {
    lion_coefficients lion;
    real gain;
} cautious_lion_coefficients;

FO_INLINE void cautious_lion_prepare(cautious_lion_coefficients *c, const lion_options *o,
                                     fo_progress *at) {
    lion_prepare(&c->lion, o, at);
    at->measured = FO_STATE_BIT(lion, exp_avg);
}

FO_INLINE void cautious_lion_measure(const cautious_lion_coefficients *c, vec param, vec grad,
                                     lion_state *s, vec_sums *sums) {
    count_agreement(sums, lion_direction(&c->lion, grad, s), grad);
}

FO_INLINE void cautious_lion_conclude(cautious_lion_coefficients *c, const lion_options *o,
                                      fo_progress *at, const fo_sums *sums, double size) {
    c->gain = caution_gain(sums);
}

FO_INLINE void cautious_lion_update(const cautious_lion_coefficients *c, vec *param, vec grad,
                                    lion_state *s) {
    *param -= c->lion.lr * with_caution(c->gain, lion_direction(&c->lion, grad, s), grad);
}
