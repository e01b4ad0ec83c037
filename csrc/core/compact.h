/* The int8 format of state: bf16 cut to three bits of fraction, with the exponent counted down from
 * the largest in each block of eight. Kernels see it as bf16. docs/precision.md gives the bytes. */
#pragma once

#include "core/pipeline.h"
#include "lanes/words.h"

/* A code's magnitude is its value's exponent and fraction, less 8 * scale, plus this. */
enum { CODE_OFFSET = 120 };

FO_INLINE uint8_t *codes_at(void *data, int64_t index) {
    return (uint8_t *)data + index / FO_COMPACT_ROW * FO_COMPACT_ROW_BYTES + index % FO_COMPACT_ROW;
}

FO_INLINE uint8_t *scale_at(void *data, int64_t index) {
    return (uint8_t *)data + index / FO_COMPACT_ROW * FO_COMPACT_ROW_BYTES + FO_COMPACT_ROW +
           index % FO_COMPACT_ROW / FO_COMPACT_BLOCK;
}

FO_INLINE words code_to_bf16(words code, words scale) {
    const words magnitude = code & 0x7F;
    return words_if(magnitude != 0, (magnitude + scale * 8 - CODE_OFFSET) << 4 | (code & 0x80)
                                                                                     << 8);
}

/* The exponent and three bits of fraction, rounded stochastically. `index` counts modulo 2^16.
 * The noise steps by the root of 2, so it is unrelated to that of the rounding to bf16 before it.
 */
FO_INLINE words coarse_magnitude(const coefficients *c, int array, words bf16, words index) {
    const uint16_t seed = (uint16_t)(c->seed * (0x85EBCA6BU + 0x3C6EF372U * (unsigned)array) >> 16);
    const words magnitude = bf16 & 0x7FFF, noise = ((index * 0x6A09 + seed) & 0xFFFF) >> 12;
    return (magnitude + words_if(magnitude <= 0x7F70, noise)) >> 4; /* never into infinity */
}

/* What is too small for its block becomes zero, so that a momentum can still change its sign. A
 * divisor takes the smallest code instead: if it vanished, the update would blow up. */
FO_INLINE words code_of(const coefficients *c, int array, words bf16, words coarse, words scale) {
    const words magnitude =
        words_max(coarse + CODE_OFFSET, scale * 8 + (uint16_t)(c->divisors >> array & 1)) -
        scale * 8;
    return words_if(coarse != 0, magnitude) | (bf16 >> 8 & 0x80);
}
