/* bfloat16: the upper half of an fp32 number. */
#pragma once

#include "lanes/lanes.h"

#if !FO_DOUBLE
/* Rounding adds an increment, and cuts. A NaN takes none: a carry could make it zero. Arithmetic
 * gives only quiet NaNs, whose upper half is still a NaN. */
FO_INLINE vec_bits add_unless_nan(vec x, vec_bits increment) {
    return vec_to_bits(x) + vec_bits_if(x == x, increment);
}

FO_INLINE vec_halves cut_to_bf16(vec x, vec_bits increment) {
    return vec_upper_halves(add_unless_nan(x, increment));
}

FO_INLINE vec_bits bf16_nearest_increment(vec x) { return 0x7FFFU + (vec_to_bits(x) >> 16 & 1U); }
FO_INLINE vec_bits bf16_stochastic_increment(vec_bits noise) { return noise >> 16; }
#endif
