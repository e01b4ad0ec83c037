/* Torch's SparseAdam: Adam on the rows that have a gradient, while the others stand still. */
#pragma once

#include "rules/adam.h"

/* With `skips_zeros` an element whose gradient is +0 stands still. That is how an accumulation
 * window says that none of its gradients had the element's row. */
FO_OPTIONS(sparse_adam, beta1, beta2, eps, skips_zeros);
FO_STATES(sparse_adam, exp_avg, exp_avg_sq);
FO_RULE(sparse_adam, FO_SKIPS_ABSENT_ROWS | FO_DIVISOR(sparse_adam, exp_avg_sq),
        .zero_grad = FO_ZERO_KEEPS_ALL);

typedef struct {
    adam_coefficients adam;
    bool skips_zeros;
} sparse_adam_coefficients;

FO_INLINE void sparse_adam_prepare(sparse_adam_coefficients *c, const sparse_adam_options *o,
                                   fo_progress *at) {
    adam_options as_adam = {o->beta1, o->beta2, o->eps};
    as_adam.eps_before_correction = 1;
    adam_prepare(&c->adam, &as_adam, at);
    c->skips_zeros = o->skips_zeros != 0;
}

FO_INLINE void sparse_adam_update(const sparse_adam_coefficients *c, vec *param, vec grad,
                                  sparse_adam_state *s) {
    vec moved = *param;
    adam_state next = {s->exp_avg, s->exp_avg_sq};
    adam_update(&c->adam, &moved, grad, &next);
    const vec_mask stands = vec_is_plus_zero(c->skips_zeros ? grad : vec_splat(1));
    *param = vec_select(stands, *param, moved);
    s->exp_avg = vec_select(stands, s->exp_avg, next.exp_avg);
    s->exp_avg_sq = vec_select(stands, s->exp_avg_sq, next.exp_avg_sq);
}
