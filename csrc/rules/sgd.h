/* Stochastic gradient descent with heavy-ball or Nesterov momentum (Sutskever et al., 2013). */
#pragma once

#include "rules/rule.h"

/* With `lr_in_buffer` the buffer is a velocity, a sum of -lr * grad, as in Keras. */
FO_OPTIONS(sgd, momentum, dampening, nesterov, lr_in_buffer);
FO_STATES(sgd, momentum_buffer);
FO_RULE(sgd, FO_MAY_LACK_STATE, FO_ABOUT(sgd, momentum_buffer).only_with = FO_OPTION(sgd, momentum),
        .operand[FO_STEP].only_with = FO_OPTION(sgd, momentum), .zero_grad = FO_ZERO_KEEPS_ALL,
        .zero_grad_unless = FO_OPTION(sgd, momentum));

typedef struct {
    real lr, momentum, grad_weight;
    fo_decay buffer;
    bool nesterov;
} sgd_coefficients;

FO_INLINE void sgd_prepare(sgd_coefficients *c, const sgd_options *o, fo_progress *at) {
    const bool velocity = o->lr_in_buffer != 0 && o->momentum != 0;
    const bool first = at->step == 1 && !velocity; /* the first buffer is the undampened gradient */
    c->lr = velocity ? -1 : at->lr;
    c->momentum = o->momentum;
    c->grad_weight = velocity ? -at->lr : 1;
    c->buffer.keep = first ? 0 : o->momentum;
    c->buffer.gain = c->grad_weight * (first ? 1 : 1 - o->dampening);
    c->nesterov = o->nesterov != 0;
}

FO_INLINE void sgd_update(const sgd_coefficients *c, vec *param, vec grad, sgd_state *s) {
    if (c->momentum != 0) {
        s->momentum_buffer = decayed(c->buffer, s->momentum_buffer, grad);
        grad = c->nesterov ? c->grad_weight * grad + c->momentum * s->momentum_buffer
                           : s->momentum_buffer;
    }
    *param -= c->lr * grad;
}
