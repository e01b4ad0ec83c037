/* Caution (Liang et al., 2024), in timm's form: a step is taken only where it agrees in sign with
 * the gradient, and is divided by the share of its tensor that does. That share is a sum, so each
 * cautious rule is a rule of its own, and the plain one keeps its single pass. */
#pragma once

#include "rules/rule.h"

/* The sums count the elements that agree, and all of them. */
FO_INLINE void count_agreement(vec_sums *sums, vec direction, vec grad) {
    sums->first += vec_select(direction * grad > 0, vec_splat(1), vec_splat(0));
    sums->second += 1;
}

FO_INLINE real caution_gain(const fo_sums *sums) {
    return (real)(1 / fmax(sums->first / sums->second, 1e-3));
}

/* A product, so that a NaN is not hidden. */
FO_INLINE vec with_caution(real gain, vec direction, vec grad) {
    return direction * vec_select(direction * grad > 0, vec_splat(gain), vec_splat(0));
}
