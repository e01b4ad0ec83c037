/* Not an optimizer: the norm of the gradients, taken by the machinery that measures for rules. */
#pragma once

#include "rules/rule.h"

FO_OPTIONS(norm, unused);
FO_NO_STATES(norm);
FO_RULE(norm, );

typedef struct {
    real unused;
} norm_coefficients;

FO_INLINE void norm_prepare(norm_coefficients *c, const norm_options *o, fo_progress *at) {}

FO_INLINE void norm_measure(const norm_coefficients *c, vec param, vec grad, norm_state *s, vec_sums *sums) {
    add_square(sums, grad);
}

FO_INLINE void norm_conclude(norm_coefficients *c, const norm_options *o, fo_progress *at, const fo_sums *sums, double size) {}

FO_INLINE void norm_update(const norm_coefficients *c, vec *param, vec grad, norm_state *s) {}
