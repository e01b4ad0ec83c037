/* Adafactor (Shazeer and Stern, 2018), in torch's form: a matrix keeps only the means of its
 * squared gradients over rows and over columns. */
#pragma once

#include "rules/rule.h"

/* A negative `eps1` stands for the parameter's machine epsilon. `decay` is decoupled, and applied
 * after the parameter has been measured. Keras has no `eps1` as a floor, and adds
 * `eps_in_square` to every squared gradient. */
FO_OPTIONS(adafactor, beta2_decay, eps1, eps2, d, decay, eps_in_square);
FO_STATES(adafactor, row_var, col_var, variance);
FO_RULE(adafactor, FO_ROW_STATE | FO_COLUMN_STATE,
        FO_ABOUT(adafactor, row_var) = {.only_for = FO_MATRICES_OR_MORE,
                                        .least_precision = FO_16_BITS},
        FO_ABOUT(adafactor, col_var) = {.only_for = FO_MATRICES_OR_MORE,
                                        .least_precision = FO_16_BITS},
        FO_ABOUT(adafactor, variance) = {.only_for = FO_VECTORS, .least_precision = FO_16_BITS},
        .zero_grad = FO_ZERO_KEEPS_PARAM, .zero_grad_unless = FO_OPTION(adafactor, decay));

typedef struct {
    fo_decay decay;
    real eps, least_estimate, largest_gain, eps_in_square, shrink, step_size;
    fo_form form;
} adafactor_coefficients;

FO_INLINE void adafactor_prepare(adafactor_coefficients *c, const adafactor_options *o,
                                 fo_progress *at) {
    c->decay = decay_by(1 - pow(at->step, o->beta2_decay));
    c->eps = o->eps1 < 0 ? at->param_epsilon : o->eps1;
    c->shrink = 1 - at->lr * o->decay;
    /* Even without an eps, an element with no gradient must not get 0 / 0. */
    c->least_estimate = fmax((double)c->eps * c->eps, FO_DOUBLE ? 0x1p-1022 : 0x1p-126);
    c->largest_gain = 1 / sqrt((double)c->least_estimate);
    c->eps_in_square = o->eps_in_square;
    c->form = at->form;
}

FO_INLINE vec adafactor_average(const adafactor_coefficients *c, vec average, vec mean_square) {
    return decayed(c->decay, average, mean_square + c->eps_in_square);
}

/* What a row's average is multiplied by to estimate one element's. */
FO_INLINE vec adafactor_column_factor(const adafactor_coefficients *c, vec column,
                                      vec mean_of_rows) {
    return column / vec_at_least(mean_of_rows, c->eps);
}

/* Inverse roots, taken once for each line, spare every element a root and a division. */
FO_INLINE vec adafactor_advance_line(const adafactor_coefficients *c, fo_line *line) {
    line->state = adafactor_average(c, line->state, line->mean_square);
    return 1 / vec_sqrt(line->is_column
                            ? adafactor_column_factor(c, line->state, line->mean_of_rows)
                            : line->state);
}

FO_INLINE vec adafactor_direction(const adafactor_coefficients *c, vec grad, adafactor_state *s) {
    if (c->form == FO_MATRICES) return grad * vec_at_most(s->row_var * s->col_var, c->largest_gain);
    vec estimate;
    if (c->form == FO_VECTOR) {
        estimate = s->variance = adafactor_average(c, s->variance, grad * grad);
    } else {
        s->row_var = adafactor_average(c, s->row_var, grad * grad);
        s->col_var = adafactor_average(c, s->col_var, grad * grad);
        estimate = s->row_var * adafactor_column_factor(c, s->col_var, s->row_var);
    }
    return grad / vec_sqrt(vec_at_least(estimate, c->least_estimate));
}

FO_INLINE void adafactor_measure(const adafactor_coefficients *c, vec param, vec grad,
                                 adafactor_state *s, vec_sums *sums) {
    const vec direction = adafactor_direction(c, grad, s);
    sums->first += param * param;
    sums->second += direction * direction;
}

FO_INLINE void adafactor_conclude(adafactor_coefficients *c, const adafactor_options *o,
                                  fo_progress *at, const fo_sums *sums, double size) {
    const double relative_step = fmin(at->lr, 1 / sqrt(at->step));
    c->step_size = fmax(o->eps2, sqrt(sums->first / size)) * relative_step /
                   fmax(1.0, sqrt(sums->second / size) / o->d);
}

FO_INLINE void adafactor_update(const adafactor_coefficients *c, vec *param, vec grad,
                                adafactor_state *s) {
    *param = c->shrink * *param - c->step_size * adafactor_direction(c, grad, s);
}
