/* Adadelta (Zeiler, 2012): steps are scaled by the size of recent steps over that of recent
 * gradients. */
#pragma once

#include "rules/rule.h"

FO_OPTIONS(adadelta, rho, eps);
FO_STATES(adadelta, square_avg, acc_delta);
FO_RULE(adadelta, FO_DIVISOR(adadelta, square_avg), .zero_grad = FO_ZERO_KEEPS_PARAM);

typedef struct {
    fo_decay decay;
    real lr, eps;
} adadelta_coefficients;

FO_INLINE void adadelta_prepare(adadelta_coefficients *c, const adadelta_options *o,
                                fo_progress *at) {
    c->decay = decay_by(o->rho);
    c->lr = at->lr;
    c->eps = o->eps;
}

FO_INLINE void adadelta_update(const adadelta_coefficients *c, vec *param, vec grad,
                               adadelta_state *s) {
    s->square_avg = decayed_square(c->decay, s->square_avg, grad);
    const vec delta = vec_sqrt(s->acc_delta + c->eps) / vec_sqrt(s->square_avg + c->eps) * grad;
    s->acc_delta = decayed_square(c->decay, s->acc_delta, delta);
    *param -= c->lr * delta;
}
