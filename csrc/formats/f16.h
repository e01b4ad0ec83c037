/* IEEE half precision. The lanes convert it, rounding to nearest. */
#pragma once

#include "lanes/lanes.h"

#if !FO_DOUBLE
#define F16_LEAST_NORMAL 0x1p-14F

/* Drops the 13 bits of fraction that a normal fp16 number lacks. */
FO_INLINE vec cut_for_f16(vec x, vec_bits noise) {
    return vec_from_bits((vec_to_bits(x) + (noise >> 19)) & ~0x1FFFU);
}

FO_INLINE vec_halves f16_stochastic(vec x, vec_bits noise) {
    /* Lifted by 2^-14, fp16's subnormals keep their spacing and lose 13 bits like the rest. */
    const vec magnitude = vec_abs(x);
    const vec lift =
        vec_select(magnitude < F16_LEAST_NORMAL, vec_splat(F16_LEAST_NORMAL), vec_splat(0));
    const vec cut = cut_for_f16(magnitude + lift, noise) - lift;
    return vec_to_f16(
        vec_select(x != x, x, vec_from_bits(vec_to_bits(cut) | (vec_to_bits(x) & 0x80000000U))));
}
#endif
