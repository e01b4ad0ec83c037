/* bfloat16: the upper half of an fp32 number. */
#pragma once

#include "lanes/lanes.h"

#if !FO_DOUBLE
/* Adds `increment`, below 2^16, and cuts to bf16. A NaN takes none: a carry could make it zero.
 * Arithmetic gives only quiet NaNs, whose upper half is still a NaN. */
FO_INLINE vec_halves cut_to_bf16(vec x, vec_bits increment) {
    return vec_upper_halves(vec_to_bits(x) + vec_bits_if(x == x, increment));
}

FO_INLINE vec_halves bf16_nearest(vec x) {
    return cut_to_bf16(x, 0x7FFFU + (vec_to_bits(x) >> 16 & 1U));
}

FO_INLINE vec_halves bf16_stochastic(vec x, vec_bits noise) { return cut_to_bf16(x, noise >> 16); }
#endif
