/* words.h for a CPU. Lanes are elements in the order of memory, and a block is eight of them. */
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

/* Lane i takes lane from[i], which is a constant, of `x` and then `more`. */
FO_INLINE words words_pick(words x, words more, words from) {
#ifdef __clang__
    words picked = x;
    for (int lane = 0; lane < FO_WORDS; lane++)
        picked[lane] = (from[lane] < FO_WORDS ? x : more)[from[lane] % FO_WORDS];
    return picked;
#else
    return __builtin_shuffle(x, more, from);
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
    return X86(shuffle_epi8, (vec_bits){0} + bytes, words_iota() / 8 + 0x8000);
}
#else
FO_INLINE words words_excess(words a, words b) { return (words)(a > b) & (a - b); }
FO_INLINE words words_max(words a, words b) { return b + words_excess(a, b); }
FO_INLINE words words_min(words a, words b) { return a - words_excess(a, b); }
FO_INLINE words words_spread(uint32_t bytes) { return words_of(bytes & 0xFFU); }
#endif

/* words_pair interleaves the upper halves of two vecs. The others move between lanes and bytes. */
#ifdef FO_ISA_AVX2
FO_INLINE words words_pair(vec_bits first, vec_bits second) {
    return (words)_mm256_blend_epi16((__m256i)(first >> 16), (__m256i)second, 0xAA);
}
FO_INLINE words words_widen(word_bytes x) {
    return X86(shuffle_epi8, _mm256_broadcastsi128_si256((__m128i)x), words_iota() + 0x8000);
}
FO_INLINE word_bytes words_narrow(words x) {
    return (word_bytes)_mm_packus_epi16(_mm256_castsi256_si128((__m256i)x),
                                        _mm256_extracti128_si256((__m256i)x, 1));
}
#else
FO_INLINE words words_pair(vec_bits first, vec_bits second) {
    return (words)(first >> 16 | (second & 0xFFFF0000U));
}
FO_INLINE words words_widen(word_bytes x) {
#ifdef FO_ISA_AVX512
    return (words)_mm512_cvtepu8_epi16((__m256i)x);
#elif defined(FO_ISA_NEON)
    return (words)vmovl_u8((uint8x8_t)x); /* gcc converts byte by byte */
#else
    return __builtin_convertvector(x, words);
#endif
}
FO_INLINE word_bytes words_narrow(words x) { return __builtin_convertvector(x, word_bytes); }
#endif

/* The upper halves of one vec and then of another, and the way back. */
FO_INLINE words words_join(vec_bits first, vec_bits second) {
    return words_pick((words)first, (words)second, words_iota() * 2 + 1);
}
FO_INLINE vec words_part(words x, int which) {
    vec_halves parts[2];
    memcpy(parts, &x, sizeof parts);
    return vec_from_bf16(parts[which]);
}

FO_INLINE words words_block_max(words x) {
    FO_EACH (round, 3) x = words_max(x, words_pick(x, x, words_iota() ^ words_of(1U << round)));
    return x;
}

/* The inverse of words_spread. */
FO_INLINE uint32_t words_firsts(words x) {
    if (FO_WORDS <= 16) return x[0] | (uint32_t)x[FO_WORDS - 8] << 8;
    const word_bytes firsts = words_narrow(words_pick(x, x, words_iota() * 8 % FO_WORDS));
    uint32_t bytes;
    memcpy(&bytes, &firsts, sizeof bytes);
    return bytes;
}
