/* The int8 format of state: bf16 cut to three bits of fraction, with the exponent counted down from
 * the largest in each block of eight. Kernels see it as bf16. docs/precision.md gives the bytes. */
#pragma once

#include "formats/table.h"
#include "lanes/words.h"

/* A code's magnitude is its value's exponent and fraction, less 8 * scale, plus this. */
enum { CODE_OFFSET = 120 };

FO_INLINE uint8_t *row_at(void *data, uint64_t index) {
    return (uint8_t *)data + index / FO_INT8_ROW * FO_INT8_ROW_BYTES;
}

FO_INLINE uint8_t *codes_at(void *data, uint64_t index) {
    return row_at(data, index) + index % FO_INT8_ROW;
}

FO_INLINE uint8_t *scale_at(void *data, uint64_t index) {
    return row_at(data, index) + FO_INT8_ROW + index % FO_INT8_ROW / FO_INT8_BLOCK;
}

FO_INLINE words code_to_bf16(words code, words scale) {
    const words magnitude = code & words_of(0x7F), sign = (code & words_of(0x80)) << 4;
    const words offset = words_add(scale * 8, words_of(0x10000 - CODE_OFFSET));
    return words_unless_zero(magnitude, words_add(magnitude, offset) | sign) << 4;
}

/* The exponent and three bits of fraction, rounded stochastically but never into infinity. `index`
 * is that of the first lane. The noise steps by the root of 2, so it is unrelated to that of the
 * rounding to bf16 before it. */
FO_INLINE words coarse_magnitude(uint32_t step_seed, int array, words bf16, uint32_t index) {
    const uint32_t seed = step_seed * (0x85EBCA6BU + 0x3C6EF372U * (unsigned)array) >> 16;
    const words phase = words_add(words_of(index * 0x6A09 + seed), words_iota() * 0x6A09);
    const words magnitude = bf16 & words_of(0x7FFF);
    const words rounded = words_min(magnitude + words_shift_right(phase, 12), words_of(0x7F7F));
    return words_shift_right(words_max(rounded, magnitude), 4);
}

/* What is too small for its block becomes zero, so that a momentum can still change its sign. A
 * divisor takes the smallest code instead: if it vanished, the update would blow up. */
FO_INLINE words code_of(bool is_divisor, words bf16, words coarse, words scale) {
    const words least = scale * 8 + words_of(is_divisor);
    const words magnitude = words_max(coarse + words_of(CODE_OFFSET), least) - scale * 8;
    return words_unless_zero(coarse, magnitude) | (words_shift_right(bf16, 8) & words_of(0x80));
}
