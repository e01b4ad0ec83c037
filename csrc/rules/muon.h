/* Muon (Jordan et al., 2024): momentum, orthogonalised. These are the passes around the matrix
 * products: the first advances the momentum and leaves the direction in scratch space, and the
 * second applies what csrc/step/directions.c has made of it. */
#pragma once

#include "rules/rule.h"

/* The options from `a` on, and `second_momentum_buffer`, are for the work between the passes. */
FO_OPTIONS(muon, momentum, nesterov, a, b, c, eps, ns_steps, adjust_lr, matrices, row_beta);
FO_STATES(muon, momentum_buffer, second_momentum_buffer, direction, result);
FO_RULE(muon, 0,
        /* The iteration would magnify the noise of int8. */
        FO_ABOUT(muon, momentum_buffer).least_precision = FO_16_BITS,
        FO_ABOUT(muon, second_momentum_buffer) = {.only_with = FO_OPTION(muon, row_beta),
                                                  .least_precision = FO_32_BITS,
                                                  .per_row = true});

/* Values of `adjust_lr` and `matrices`. */
enum { MUON_ORIGINAL, MUON_MATCH_RMS_ADAMW, MUON_SPECTRAL_UNCLAMPED };
enum { MUON_ONLY_MATRICES, MUON_STACKED, MUON_FLATTENED };
/* A group's lists. Each may be empty. */
enum {
    MUON_COEFFICIENTS, /* a triple for each step, in place of the options; the last one repeats */
    MUON_ROW_SPLITS,   /* the rows of each part, or else one number of equal parts */
    MUON_FORMATS,      /* of the products: on a CPU, then on a GPU */
};

typedef struct {
    fo_decay decay;
    real lr;
    bool nesterov;
} muon_coefficients;

FO_INLINE void muon_prepare(muon_coefficients *c, const muon_options *o, fo_progress *at) {
    c->decay = decay_by(o->momentum);
    c->lr = at->lr;
    c->nesterov = o->nesterov != 0;
}

/* Leaves the direction's sum of squares in `first`, and in `largest` a 1 to show that it ran. */
FO_INLINE void muon_propose(const muon_coefficients *c, vec grad, muon_state *s, vec_sums *sums) {
    s->momentum_buffer = decayed(c->decay, s->momentum_buffer, grad);
    s->direction = c->nesterov ? decayed(c->decay, s->momentum_buffer, grad) : s->momentum_buffer;
    add_square(sums, s->direction);
    sums->largest = vec_splat(1);
}

FO_INLINE void muon_update(const muon_coefficients *c, vec *param, vec grad, muon_state *s) {
    *param -= c->lr * s->result;
}
