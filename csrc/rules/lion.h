/* Lion (Chen et al., 2023): the sign of a blend of momentum and gradient. */
#pragma once

#include "rules/rule.h"

FO_OPTIONS(lion, beta1, beta2);
FO_STATES(lion, exp_avg);
FO_RULE(lion, 0);

typedef struct {
    fo_decay blend, momentum;
    real lr;
} lion_coefficients;

FO_INLINE void lion_prepare(lion_coefficients *c, const lion_options *o, fo_progress *at) {
    c->blend = decay_by(o->beta1);
    c->momentum = decay_by(o->beta2);
    c->lr = at->lr;
}

FO_INLINE void lion_update(const lion_coefficients *c, vec *param, vec grad, lion_state *s) {
    const vec blend = decayed(c->blend, s->exp_avg, grad);
    /* A NaN in the momentum never leaves. Its sign would be 0, and freeze the weight in silence. */
    *param -= c->lr * vec_select(blend != blend, blend, vec_sign(blend));
    s->exp_avg = decayed(c->momentum, s->exp_avg, grad);
}
