/* Muon (Jordan et al., 2024): momentum, orthogonalised. These are the passes around the matrix
 * products: the first leaves the direction in scratch space, and the second applies what the caller
 * has made of it. */
#pragma once

#include "rules/rule.h"

/* The options from `a` on are the caller's, who also sets `lr_scale` from each matrix's shape. */
FO_OPTIONS(muon, momentum, nesterov, a, b, c, eps, ns_steps, adjust_lr, lr_scale);
FO_STATES(muon, momentum_buffer, direction);
FO_RULE(muon, 0,
        /* The iteration would magnify the noise of int8. */
        FO_ABOUT(muon, momentum_buffer).least_precision = FO_16_BITS);

typedef struct {
    fo_decay decay;
    real lr;
    bool nesterov;
} muon_coefficients;

FO_INLINE void muon_prepare(muon_coefficients *c, const muon_options *o, fo_progress *at) {
    c->decay = decay_by(o->momentum);
    c->lr = at->lr * o->lr_scale;
    c->nesterov = o->nesterov != 0;
}

FO_INLINE void muon_propose(const muon_coefficients *c, vec grad, muon_state *s) {
    const vec buffer = decayed(c->decay, s->momentum_buffer, grad);
    s->direction = c->nesterov ? decayed(c->decay, buffer, grad) : buffer;
}

FO_INLINE void muon_update(const muon_coefficients *c, vec *param, vec grad, muon_state *s) {
    s->momentum_buffer = decayed(c->decay, s->momentum_buffer, grad);
    *param -= c->lr * s->direction;
}
