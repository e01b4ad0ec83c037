/* RMSprop (Tieleman and Hinton, 2012), and its centered form with momentum (Graves, 2013). */
#pragma once

#include "rules/rule.h"

FO_OPTIONS(rmsprop, alpha, eps, momentum, centered, eps_inside_sqrt, lr_in_buffer);
FO_STATES(rmsprop, square_avg, momentum_buffer, grad_avg);
FO_RULE(rmsprop, FO_DIVISOR(rmsprop, square_avg),
        FO_ABOUT(rmsprop, momentum_buffer).only_with = FO_OPTION(rmsprop, momentum),
        FO_ABOUT(rmsprop, grad_avg).only_with = FO_OPTION(rmsprop, centered),
        /* Centering takes the difference of two nearly equal numbers: noise, in 16 bits. */
        FO_ABOUT(rmsprop, grad_avg).wide_with = FO_OPTION(rmsprop, centered),
        FO_ABOUT(rmsprop, square_avg).wide_with = FO_OPTION(rmsprop, centered),
        .zero_grad = FO_ZERO_KEEPS_PARAM, .zero_grad_unless = FO_OPTION(rmsprop, momentum));

typedef struct {
    fo_decay decay;
    real least_variance, lr, buffer_gain, momentum, eps_inside, eps_outside;
    bool centered;
} rmsprop_coefficients;

FO_INLINE void rmsprop_prepare(rmsprop_coefficients *c, const rmsprop_options *o, fo_progress *at) {
    c->decay = decay_by(o->alpha);
    const bool velocity = o->lr_in_buffer != 0 && o->momentum != 0;
    c->lr = velocity ? 1 : at->lr;
    c->buffer_gain = velocity ? at->lr : 1;
    c->momentum = o->momentum;
    c->eps_inside = o->eps_inside_sqrt != 0 ? o->eps : 0;
    c->eps_outside = o->eps_inside_sqrt != 0 ? 0 : o->eps;
    c->least_variance = at->state_epsilon;
    c->centered = o->centered != 0;
}

FO_INLINE void rmsprop_update(const rmsprop_coefficients *c, vec *param, vec grad,
                              rmsprop_state *s) {
    vec variance = s->square_avg = decayed_square(c->decay, s->square_avg, grad);
    if (c->centered) {
        s->grad_avg = decayed(c->decay, s->grad_avg, grad);
        /* Only rounding makes this negative, and its size is then the best estimate. 16-bit state
         * can also make it vanish, which would leave a division by eps. */
        variance =
            vec_max(vec_abs(variance - s->grad_avg * s->grad_avg), c->least_variance * variance);
    }
    vec direction = grad / (vec_sqrt(variance + c->eps_inside) + c->eps_outside);
    if (c->momentum != 0)
        direction = s->momentum_buffer =
            c->momentum * s->momentum_buffer + c->buffer_gain * direction;
    *param -= c->lr * direction;
}
