/* AVX2 lanes, with F16C. */
#pragma once

#include <immintrin.h>

#define FO_VECTOR_BYTES 32
#include "lanes/gnu.h"

#if FO_DOUBLE
FO_INLINE vec vec_sqrt(vec x) { return _mm256_sqrt_pd(x); }
#else
FO_INLINE vec vec_sqrt(vec x) { return _mm256_sqrt_ps(x); }
FO_INLINE vec vec_from_bf16(vec_halves x) {
    return (vec)((vec_bits)_mm256_cvtepu16_epi32((__m128i)x) << 16);
}
FO_INLINE vec_halves vec_upper_halves(vec_bits x) {
    const __m256i lowered = (__m256i)(x >> 16);
    return (vec_halves)_mm_packus_epi32(_mm256_castsi256_si128(lowered),
                                        _mm256_extracti128_si256(lowered, 1));
}
FO_INLINE vec vec_from_f16(vec_halves x) { return _mm256_cvtph_ps((__m128i)x); }
FO_INLINE vec_halves vec_to_f16(vec x) {
    return (vec_halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}
#endif
