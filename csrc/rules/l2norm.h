/* Not an optimizer: writes the L2 norm of each tensor's staged gradient to its scalar. */
#pragma once

#include "rules/rule.h"

/* With `only_stages` there is no scalar: the caller wants the joint norm that a stage takes. */
FO_OPTIONS(l2norm, only_stages);
FO_NO_STATES(l2norm);
FO_RULE(l2norm, FO_KEEPS_PARAMS, .scalars = {"norm"},
        .operand[FO_SCALAR].only_without = FO_OPTION(l2norm, only_stages),
        .zero_grad = FO_ZERO_KEEPS_ALL);

typedef struct {
    real unused;
} l2norm_coefficients;

FO_INLINE void l2norm_prepare(l2norm_coefficients *c, const l2norm_options *o, fo_progress *at) {
    at->measured = FO_BIT(FO_GRAD);
    at->idle = o->only_stages != 0;
}

FO_INLINE void l2norm_measure(const l2norm_coefficients *c, vec param, vec grad, l2norm_state *s,
                              vec_sums *sums) {
    add_square(sums, grad);
}

FO_INLINE void l2norm_conclude(l2norm_coefficients *c, const l2norm_options *o, fo_progress *at,
                               const fo_sums *sums, double size) {
    at->scalar[0] = sums_norm(sums);
    at->idle = true;
}

FO_INLINE void l2norm_update(const l2norm_coefficients *c, vec *param, vec grad, l2norm_state *s) {}
