/* 16-bit integer lanes, for the int8 format. A block is eight neighbouring lanes. C's operators
 * serve where no lane overflows or shifts right, and the functions everywhere else. */
#pragma once

#include "lanes/lanes.h"

#ifndef FO_VECTOR_BYTES
#include "lanes/word_pairs.h"
#else
enum { FO_WORDS = FO_VECTOR_BYTES / 2 };

typedef uint16_t words __attribute__((vector_size(FO_VECTOR_BYTES)));
typedef uint8_t word_bytes __attribute__((vector_size(FO_WORDS)));

FO_INLINE words words_of(uint32_t x) { return (words){0} + (uint16_t)x; }
FO_INLINE words words_add(words a, words b) { return a + b; }
FO_INLINE words words_shift_right(words x, int bits) { return x >> bits; }
FO_INLINE words words_unless_zero(words test, words x) { return (words)(test != 0) & x; }

FO_INLINE words words_iota(void) {
    words index = {0};
    _Pragma("GCC unroll 32") for (int lane = 0; lane < FO_WORDS; lane++) index[lane] =
        (uint16_t)lane;
    return index;
}

/* Exchanges each lane with the one `distance` away in its block. */
FO_INLINE words words_swap(words x, int distance) {
    words swapped = x;
    _Pragma("GCC unroll 32") for (int lane = 0; lane < FO_WORDS; lane++) swapped[lane] =
        x[lane ^ distance];
    return swapped;
}

/* words_spread gives each block's lanes one of the first bytes; words_firsts is its inverse. */
#if defined(FO_ISA_AVX512)
FO_INLINE words words_max(words a, words b) {
    return (words)_mm512_max_epu16((__m512i)a, (__m512i)b);
}
FO_INLINE words words_min(words a, words b) {
    return (words)_mm512_min_epu16((__m512i)a, (__m512i)b);
}
FO_INLINE words words_widen(word_bytes x) { return (words)_mm512_cvtepu8_epi16((__m256i)x); }
FO_INLINE word_bytes words_narrow(words x) { return (word_bytes)_mm512_cvtepi16_epi8((__m512i)x); }
FO_INLINE words words_spread(uint32_t bytes) {
    return (words)_mm512_shuffle_epi8(_mm512_set1_epi32((int)bytes),
                                      (__m512i)(words_iota() / 8 + 0x8000));
}
FO_INLINE uint32_t words_firsts(words x) {
    const __m128i firsts =
        _mm512_castsi512_si128(_mm512_permutexvar_epi16((__m512i)(words_iota() * 8), (__m512i)x));
    return (uint32_t)_mm_cvtsi128_si32(_mm_packus_epi16(firsts, firsts));
}
#elif defined(FO_ISA_AVX2)
FO_INLINE words words_max(words a, words b) {
    return (words)_mm256_max_epu16((__m256i)a, (__m256i)b);
}
FO_INLINE words words_min(words a, words b) {
    return (words)_mm256_min_epu16((__m256i)a, (__m256i)b);
}
FO_INLINE words words_widen(word_bytes x) { return (words)_mm256_cvtepu8_epi16((__m128i)x); }
FO_INLINE word_bytes words_narrow(words x) {
    return (word_bytes)_mm_packus_epi16(_mm256_castsi256_si128((__m256i)x),
                                        _mm256_extracti128_si256((__m256i)x, 1));
}
FO_INLINE words words_spread(uint32_t bytes) {
    return (words)_mm256_shuffle_epi8(_mm256_set1_epi32((int)bytes),
                                      (__m256i)(words_iota() / 8 + 0x8000));
}
FO_INLINE uint32_t words_firsts(words x) { return x[0] | (uint32_t)x[8] << 8; }
#else
FO_INLINE words words_max(words a, words b) { return b + ((words)(a > b) & (a - b)); }
FO_INLINE words words_min(words a, words b) { return a ^ b ^ words_max(a, b); }
FO_INLINE words words_widen(word_bytes x) { return __builtin_convertvector(x, words); }
FO_INLINE word_bytes words_narrow(words x) { return __builtin_convertvector(x, word_bytes); }
FO_INLINE words words_spread(uint32_t bytes) { return words_of(bytes & 0xFFU); }
FO_INLINE uint32_t words_firsts(words x) { return x[0]; }
#endif
#endif
