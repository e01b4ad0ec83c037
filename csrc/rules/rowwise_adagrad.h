/* Row-wise Adagrad, in FBGEMM's form: a row sums the means of its squared gradients. Each element
 * of a vector is a row. */
#pragma once

#include "rules/rule.h"

/* `decay` is decoupled. A row whose gradient is zero stands still, and does not decay either. */
FO_OPTIONS(rowwise_adagrad, eps, decay);
FO_STATES(rowwise_adagrad, sum);
FO_RULE(rowwise_adagrad, FO_ROW_STATE,
        FO_ABOUT(rowwise_adagrad, sum) = {.least_precision = FO_32_BITS,
                                          .start_key = "initial_accumulator_value"},
        .zero_grad = FO_ZERO_KEEPS_ALL);

typedef struct {
    real lr, eps, shrink;
    bool has_rows;
} rowwise_adagrad_coefficients;

FO_INLINE void rowwise_adagrad_prepare(rowwise_adagrad_coefficients *c,
                                       const rowwise_adagrad_options *o, fo_progress *at) {
    c->lr = at->lr;
    c->eps = o->eps;
    c->shrink = 1 - at->lr * o->decay;
    c->has_rows = at->form == FO_MATRICES;
}

/* Advances a sum, and gives its row's rate: 0 if that stands still. */
FO_INLINE vec rowwise_adagrad_rate(const rowwise_adagrad_coefficients *c, vec *sum,
                                   vec mean_square) {
    *sum += mean_square;
    return vec_select(mean_square == 0, vec_splat(0), c->lr / (vec_sqrt(*sum) + c->eps));
}

FO_INLINE vec rowwise_adagrad_advance_line(const rowwise_adagrad_coefficients *c, fo_line *line) {
    return rowwise_adagrad_rate(c, &line->state, line->mean_square);
}

FO_INLINE void rowwise_adagrad_update(const rowwise_adagrad_coefficients *c, vec *param, vec grad,
                                      rowwise_adagrad_state *s) {
    const vec rate = c->has_rows ? s->sum : rowwise_adagrad_rate(c, &s->sum, grad * grad);
    *param = vec_select(rate == 0, *param, c->shrink * *param) - rate * grad;
}
