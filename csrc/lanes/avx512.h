/* AVX-512 lanes (F, BW, DQ and VL). */
#pragma once

#include <immintrin.h>

#define FO_VECTOR_BYTES 64
#include "lanes/gnu.h"

#if FO_DOUBLE
FO_INLINE vec vec_sqrt(vec x) { return _mm512_sqrt_pd(x); }
#else
FO_INLINE vec vec_sqrt(vec x) { return _mm512_sqrt_ps(x); }
FO_INLINE vec vec_from_bf16(vec_halves x) {
    return (vec)_mm512_maskz_permutexvar_epi16(0xAAAAAAAAU, (__m512i)(vec_count_from(0) << 16),
                                               _mm512_castsi256_si512((__m256i)x));
}
FO_INLINE vec_halves vec_upper_halves(vec_bits x) {
    const __m512i odd_words = (__m512i)(vec_count_from(0) * 0x40004U + 0x30001U);
    return (vec_halves)_mm512_castsi512_si256(_mm512_permutexvar_epi16(odd_words, (__m512i)x));
}
FO_INLINE vec vec_from_f16(vec_halves x) { return _mm512_cvtph_ps((__m256i)x); }
FO_INLINE vec_halves vec_to_f16(vec x) {
    return (vec_halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}
#endif

/* Masked moves stand in for the memcpy of variable length that other instruction sets need. */
#define FO_MASKED_MOVES 1

FO_INLINE vec vec_load_bytes(const void *from, int bytes) {
    return (vec)_mm512_maskz_loadu_epi8(~0ULL >> (64 - bytes), from);
}

FO_INLINE void vec_store_bytes(void *to, vec x, int bytes) {
    _mm512_mask_storeu_epi8(to, ~0ULL >> (64 - bytes), (__m512i)x);
}
