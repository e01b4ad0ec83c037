/* Master weights: what makes a 16-bit parameter an fp32 one. */
#pragma once

#include "formats/formats.h"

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
