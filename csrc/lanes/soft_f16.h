/* fp16 conversion in ordinary arithmetic, for lanes that have no instruction for it. */
#pragma once

enum { F16_REBIAS = (127 - 15) << 23 };

FO_INLINE vec vec_from_f16(vec_halves halves) {
    const vec_bits bits = vec_to_bits(vec_from_bf16(halves)) >> 16;
    const vec_bits shifted = (bits & 0x7FFFU) << 13;
    const vec normal = vec_from_bits(shifted + F16_REBIAS);
    /* Read as a normal number, a subnormal x comes out as (x + 2^-14) / 2. */
    vec magnitude = vec_select(normal < 0x1p-14F, 2 * normal - 0x1p-14F, normal);
    magnitude = vec_select(normal >= 0x1p16F, vec_from_bits(shifted | 0x7F800000U), magnitude);
    return vec_from_bits(vec_to_bits(magnitude) | (bits & 0x8000U) << 16);
}

FO_INLINE vec_halves vec_to_f16(vec x) {
    const vec magnitude = vec_abs(x);
    const vec_bits bits = vec_to_bits(magnitude);
    const vec_bits normal = (bits - F16_REBIAS + 0xFFFU + (bits >> 13 & 1U)) >> 13;
    /* Floats just above 0.5 are 2^-24 apart, like fp16 subnormals, so the addition rounds. */
    const vec_bits subnormal = vec_to_bits(magnitude + 0.5F) & 0x7FFU;
    const vec_bits zero = bits & 0U;
    vec result = vec_select(magnitude < 0x1p-14F, vec_from_bits(subnormal), vec_from_bits(normal));
    result = vec_select(magnitude >= 0x1p16F, vec_from_bits(zero + 0x7C00U), result);
    result = vec_select(x != x, vec_from_bits(zero + 0x7E00U), result);
    return vec_upper_halves(vec_to_bits(result) << 16 | (vec_to_bits(x) & 0x80000000U));
}
