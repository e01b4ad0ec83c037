/* words.h for a CPU. A block is eight elements that are neighbours in memory. */
#pragma once

enum { FO_WORDS = 2 * FO_LANES };

typedef uint16_t words __attribute__((vector_size(FO_VECTOR_BYTES)));
typedef int16_t signed_words __attribute__((vector_size(FO_VECTOR_BYTES)));
typedef uint8_t word_bytes __attribute__((vector_size(FO_WORDS)));

FO_INLINE words words_of(uint32_t x) { return (words){0} + (uint16_t)x; }
FO_INLINE words words_add(words a, words b) { return a + b; }
FO_INLINE words words_shift_right(words x, int bits) { return x >> bits; }

FO_INLINE words words_above(words a, words b) { return (words)((signed_words)a > (signed_words)b); }

FO_INLINE words words_iota(void) { return (words)(vec_count_from(0) * 0x20002U + 0x10000U); }
/* Each lane's element, in the order of memory. */
FO_INLINE words words_elements(void) {
    return (words)(vec_count_from(0) * 0x10001U + ((uint32_t)FO_LANES << 16));
}

/* Lane i takes lane from[i], which is a constant. */
FO_INLINE words words_pick(words x, words from) {
#ifdef __clang__
    words picked = x;
    for (int lane = 0; lane < FO_WORDS; lane++) picked[lane] = x[from[lane]];
    return picked;
#else
    return __builtin_shuffle(x, from);
#endif
}

/* words_excess is a - b, or 0 if that is negative. words_spread gives each block's lanes one of the
 * first bytes. */
#if defined(FO_ISA_AVX512) || defined(FO_ISA_AVX2)
#ifdef FO_ISA_AVX512
#define X86(name, a, b) (words) _mm512_##name((__m512i)(a), (__m512i)(b))
#else
#define X86(name, a, b) (words) _mm256_##name((__m256i)(a), (__m256i)(b))
#endif
FO_INLINE words words_max(words a, words b) { return X86(max_epu16, a, b); }
FO_INLINE words words_min(words a, words b) { return X86(min_epu16, a, b); }
FO_INLINE words words_excess(words a, words b) { return X86(subs_epu16, a, b); }
FO_INLINE words words_spread(uint32_t bytes) {
    return X86(shuffle_epi8, (vec_bits){0} + bytes, words_elements() / 8 + 0x8000);
}
#else
FO_INLINE words words_excess(words a, words b) { return (words)(a > b) & (a - b); }
FO_INLINE words words_max(words a, words b) { return b + words_excess(a, b); }
FO_INLINE words words_min(words a, words b) { return a - words_excess(a, b); }
FO_INLINE words words_spread(uint32_t bytes) { return words_of(bytes & 0xFFU); }
#endif

/* words_pair takes the upper halves of two vecs. The others move between lanes and bytes in the
 * order of memory. */
#ifdef FO_ISA_AVX2
FO_INLINE words words_pair(vec_bits first, vec_bits second) {
    return (words)_mm256_blend_epi16((__m256i)(first >> 16), (__m256i)second, 0xAA);
}
FO_INLINE words words_widen(word_bytes x) {
    return X86(shuffle_epi8, _mm256_broadcastsi128_si256((__m128i)x), words_elements() + 0x8000);
}
FO_INLINE word_bytes words_narrow(words x) {
    const vec_bits quarters = {0x0C080400, ~0U, 0x0E0A0602, ~0U, ~0U, 0x0C080400, ~0U, 0x0E0A0602};
    const __m256i placed = (__m256i)X86(shuffle_epi8, x, quarters);
    return (word_bytes)(_mm256_castsi256_si128(placed) | _mm256_extracti128_si256(placed, 1));
}
#else
FO_INLINE words words_pair(vec_bits first, vec_bits second) {
    return (words)(first >> 16 | (second & 0xFFFF0000U));
}
FO_INLINE words words_widen(word_bytes x) {
#ifdef FO_ISA_AVX512
    return words_pick((words)_mm512_cvtepu8_epi16((__m256i)x), words_elements());
#else
    return words_pick(__builtin_convertvector(x, words), words_elements());
#endif
}
FO_INLINE word_bytes words_narrow(words x) {
    const words lanes = words_iota() % FO_LANES * 2 + words_iota() / FO_LANES;
    return __builtin_convertvector(words_pick(x, lanes), word_bytes);
}
#endif

FO_INLINE words words_block_max(words x) {
    FO_UNROLL
    for (int distance = 1; distance < FO_LANES && distance < 8; distance *= 2)
        x = words_max(x, (words)vec_swap((vec)x, distance));
    return FO_LANES < 8 ? words_max(x, (words)((vec_bits)x << 16 | (vec_bits)x >> 16)) : x;
}

/* The inverse of words_spread. */
FO_INLINE uint32_t words_firsts(words x) {
    const vec_bits pairs = (vec_bits)x;
    if (FO_LANES == 16) return pairs[0] | pairs[FO_LANES / 2] << 8;
    return pairs[0] | pairs[0] >> 8;
}
