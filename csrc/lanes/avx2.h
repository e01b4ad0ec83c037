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
    const vec_bits to_upper_halves = vec_count_from(0) * 0x02020000U + 0x01008080U;
    return (vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)x),
                                    (__m256i)to_upper_halves);
}
FO_INLINE vec_halves vec_upper_halves(vec_bits x) {
    const __m256i packed = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi64x(0x0F0E0B0A07060302));
    return (vec_halves)_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0x08));
}
FO_INLINE vec vec_from_f16(vec_halves x) { return _mm256_cvtph_ps((__m128i)x); }
FO_INLINE vec_halves vec_to_f16(vec x) {
    return (vec_halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
}
#endif
