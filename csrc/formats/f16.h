/* IEEE half precision. The lanes convert it, rounding to nearest. */
#pragma once

#include "lanes/lanes.h"

#if !FO_DOUBLE
FO_INLINE vec_halves f16_stochastic(vec x, vec_bits noise) {
    /* Lifted by 2^-14, fp16's subnormals keep their spacing and lose 13 bits like the rest. */
    const vec magnitude = vec_abs(x);
    const vec lift = vec_select(magnitude < 0x1p-14F, vec_splat(0x1p-14F), vec_splat(0));
    const vec cut =
        vec_from_bits((vec_to_bits(magnitude + lift) + (noise >> 19)) & ~0x1FFFU) - lift;
    return vec_to_f16(
        vec_select(x != x, x, vec_from_bits(vec_to_bits(cut) | (vec_to_bits(x) & 0x80000000U))));
}
#endif
