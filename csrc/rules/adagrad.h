/* Adagrad (Duchi et al., 2011): each element's step shrinks with its gradient history. */
#pragma once

#include "rules/rule.h"

/* `uncounted` is for a caller with no lr_decay, and no place for a count. */
FO_OPTIONS(adagrad, lr_decay, eps, eps_inside_sqrt, uncounted);
FO_STATES(adagrad, sum);
FO_RULE(adagrad, FO_DIVISOR(adagrad, sum),
        FO_ABOUT(adagrad, sum).start_key = "initial_accumulator_value",
        .operand[FO_STEP].only_without = FO_OPTION(adagrad, uncounted),
        .zero_grad = FO_ZERO_KEEPS_ALL);

typedef struct {
    real lr, eps_inside, eps_outside;
} adagrad_coefficients;

FO_INLINE void adagrad_prepare(adagrad_coefficients *c, const adagrad_options *o, fo_progress *at) {
    c->lr = at->lr / (1 + (at->step - 1) * o->lr_decay);
    c->eps_inside = o->eps_inside_sqrt != 0 ? o->eps : 0;
    c->eps_outside = o->eps_inside_sqrt != 0 ? 0 : o->eps;
}

FO_INLINE void adagrad_update(const adagrad_coefficients *c, vec *param, vec grad,
                              adagrad_state *s) {
    s->sum += grad * grad;
    *param -= c->lr * grad / (vec_sqrt(s->sum + c->eps_inside) + c->eps_outside);
}
