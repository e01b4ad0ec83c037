/* The 16-bit storage formats: decoding, and rounding to nearest or stochastically. */
#pragma once

#include "fused_optim/fused_optim.h"
#include "lanes/lanes.h"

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

/* Adds `increment`, below 2^16, and cuts to bf16. A NaN takes none: a carry could make it zero.
 * Arithmetic gives only quiet NaNs, whose upper half is still a NaN. */
FO_INLINE vec_halves cut_to_bf16(vec x, vec_bits increment) {
    return vec_upper_halves(vec_to_bits(x) + vec_bits_if(x == x, increment));
}

FO_INLINE vec_halves encode_nearest(int format, vec x) {
    return format == FO_BF16 ? cut_to_bf16(x, 0x7FFFU + (vec_to_bits(x) >> 16 & 1U))
                             : vec_to_f16(x);
}

/* Rounds away from zero with a probability equal to the fraction lost. `noise` is uniform. */
FO_INLINE vec_halves encode_stochastic(int format, vec x, vec_bits noise) {
    if (format == FO_BF16) return cut_to_bf16(x, noise >> 16);
    /* Lifted by 2^-14, fp16's subnormals keep their spacing and lose 13 bits like the rest. */
    const vec magnitude = vec_abs(x);
    const vec lift = vec_select(magnitude < 0x1p-14F, vec_splat(0x1p-14F), vec_splat(0));
    const vec cut =
        vec_from_bits((vec_to_bits(magnitude + lift) + (noise >> 19)) & ~0x1FFFU) - lift;
    return vec_to_f16(
        vec_select(x != x, x, vec_from_bits(vec_to_bits(cut) | (vec_to_bits(x) & 0x80000000U))));
}

/* Noise is an element's phase plus a seed. The seed is a fresh hash at each step, which alone makes
 * every element's noise uniform and independent over time. Across elements it only has to spread
 * evenly, and multiples of the golden ratio do that for the price of an addition. */
#define FO_PHASE_STEP 0x9E3779B9U

FO_INLINE vec_bits noise_phase(int64_t index) {
    return vec_count_from((uint32_t)index) * FO_PHASE_STEP;
}
#endif

/* The value that a store would leave. */
FO_INLINE vec round_to_format(int format, vec x) {
#if !FO_DOUBLE
    if (format != FO_F32) return decode_half(format, encode_nearest(format, x));
#endif
    return x;
}

FO_INLINE uint32_t rounding_seed(double step) {
    uint64_t bits = (uint64_t)(int64_t)step * 0x9E3779B97F4A7C15U;
    bits = (bits ^ bits >> 32) * 0xD1342543DE82EF95U;
    bits = (bits ^ bits >> 29) * 0xD1342543DE82EF95U;
    return (uint32_t)(bits >> 32);
}

#if !FO_DOUBLE
/* The fp32 weight behind a 16-bit parameter. Whoever overwrote the parameter since is obeyed:
 * fp16's copy counts only while it rounds to the parameter, and bf16's low bits are a signed offset
 * of at most half a unit in the last place. */
FO_INLINE vec join_master(int format, vec param, vec stored) {
    if (format == FO_F16)
        return vec_select(round_to_format(FO_F16, stored) == param, stored, param);
    const vec_bits low = vec_to_bits(stored);
    const vec joined = vec_from_bits(vec_to_bits(param) + (low >> 16) - (low >> 31 << 16));
    return vec_select(joined != joined, param, joined); /* a stale offset below zero wraps to NaN */
}

/* Ties round away from zero, so that the offset always fits. It goes in the upper half of `stored`.
 */
FO_INLINE void split_master(int format, vec *param, vec *stored) {
    const vec_bits bits = vec_to_bits(*param);
    *stored = format == FO_F16 ? *param : vec_from_bits(bits << 16);
    if (format == FO_BF16)
        *param = vec_from_bits((bits + vec_bits_if(*param == *param, bits * 0U + 0x8000U)) &
                               0xFFFF0000U);
}
#endif
