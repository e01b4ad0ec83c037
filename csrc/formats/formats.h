/* Decodes and encodes a `vec` in whichever format it is given. */
#pragma once

#include "formats/bf16.h"
#include "formats/f16.h"
#include "formats/noise.h"
#include "formats/table.h"

#define WITH_CONSTANT_FORMAT(format, function, ...)                 \
    do {                                                            \
        if ((format) == FO_BF16) function(FO_BF16, __VA_ARGS__);    \
        else if ((format) == FO_F16) function(FO_F16, __VA_ARGS__); \
        else function(FO_DOUBLE ? FO_F64 : FO_F32, __VA_ARGS__);    \
    } while (0)

#if !FO_DOUBLE
FO_INLINE vec decode_half(int format, vec_halves stored) {
    return format == FO_BF16 ? vec_from_bf16(stored) : vec_from_f16(stored);
}

FO_INLINE vec_halves encode_nearest(int format, vec x) {
    return format == FO_BF16 ? cut_to_bf16(x, bf16_nearest_increment(x)) : vec_to_f16(x);
}

/* Rounds away from zero with a probability equal to the fraction lost. `noise` is uniform. */
FO_INLINE vec_halves encode_stochastic(int format, vec x, vec_bits noise) {
    return format == FO_BF16 ? cut_to_bf16(x, bf16_stochastic_increment(noise))
                             : f16_stochastic(x, noise);
}
#endif

/* The value that a store would leave. */
FO_INLINE vec round_to_format(int format, vec x) {
#if !FO_DOUBLE
    if (format != FO_F32) return decode_half(format, encode_nearest(format, x));
#endif
    return x;
}
