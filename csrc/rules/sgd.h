/* Stochastic gradient descent with heavy-ball or Nesterov momentum (Sutskever et al., 2013). */
#pragma once

#include "rules/rule.h"

FO_OPTIONS(sgd, momentum, dampening, nesterov);
FO_STATES(sgd, momentum_buffer);
FO_RULE(sgd, .optional = {{"momentum_buffer", "momentum"}, {"step", "momentum"}});

typedef struct {
    real lr, momentum;
    fo_decay buffer;
    bool nesterov;
} sgd_coefficients;

FO_INLINE void sgd_prepare(sgd_coefficients *c, const sgd_options *o, fo_progress *at) {
    const bool first = at->step == 1; /* the first buffer is the undampened gradient */
    c->lr = at->lr;
    c->momentum = o->momentum;
    c->buffer.keep = first ? 0 : o->momentum;
    c->buffer.gain = first ? 1 : 1 - o->dampening;
    c->nesterov = o->nesterov != 0;
}

FO_INLINE void sgd_update(const sgd_coefficients *c, vec *param, vec grad, sgd_state *s) {
    if (c->momentum != 0) {
        s->momentum_buffer = decayed(c->buffer, s->momentum_buffer, grad);
        grad = c->nesterov ? grad + c->momentum * s->momentum_buffer : s->momentum_buffer;
    }
    *param -= c->lr * grad;
}
