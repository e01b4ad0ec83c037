/* int8 state on a CPU: decoded and encoded in registers, two vecs at a time. */
#pragma once

#include "core/pipeline.h"
#include "formats/int8.h"

#if !FO_DOUBLE
/* Where one state's blocks lie, and how many elements a move takes: a constant, FO_WORDS or 8. */
typedef struct {
    char *codes;
    uint8_t *scales;
    size_t count;
} int8_blocks;

FO_INLINE words load_blocks(bool is_divisor, int8_blocks from) {
    word_bytes codes = {0};
    uint32_t scales = 0;
    memcpy(&codes, from.codes, from.count);
    memcpy(&scales, from.scales, from.count / FO_INT8_BLOCK);
    return decode_int8(is_divisor, words_widen(codes), words_spread(scales));
}

FO_INLINE void store_blocks(bool is_divisor, const coefficients *c, int8_blocks to, words rounded) {
    const words scale = words_block_max(finite_level(rounded)) >> 3;
    const word_bytes codes =
        words_narrow(encode_int8(is_divisor, rounded, scale << 3, c->underflow_depth));
    const uint32_t scales = words_firsts(scale);
    memcpy(to.codes, &codes, to.count);
    memcpy(to.scales, &scales, to.count / FO_INT8_BLOCK);
}
#endif
