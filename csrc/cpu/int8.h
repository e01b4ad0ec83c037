/* int8 state on a CPU: expanded to a tile of bf16 before a kernel, and compressed after it. */
#pragma once

#include "core/pipeline.h"
#include "formats/int8.h"

enum { BLOCKS = FO_WORDS / FO_INT8_BLOCK };

/* In these two `blocks` is a constant: BLOCKS, or 1 at the edges. */
FO_INLINE void expand_blocks(void *data, int64_t index, char *tile, size_t blocks) {
    word_bytes codes = {0};
    uint32_t scales = 0;
    __builtin_prefetch(codes_at(data, index) + 2048);
    memcpy(&codes, codes_at(data, index), blocks * FO_INT8_BLOCK);
    memcpy(&scales, scale_at(data, index), blocks);
    const words bf16 = code_to_bf16(words_widen(codes), words_spread(scales));
    memcpy(tile, &bf16, blocks * FO_INT8_BLOCK * 2);
}

FO_INLINE void compress_blocks(const coefficients *c, int array, void *data, int64_t place,
                               int64_t index, const char *tile, size_t blocks) {
    words bf16 = {0};
    memcpy(&bf16, tile, blocks * FO_INT8_BLOCK * 2);
    const words coarse = coarse_magnitude(c->seed, array, bf16, (uint32_t)index);
    words scale = coarse >> 3;
    FO_UNROLL
    for (int distance = 1; distance < FO_INT8_BLOCK; distance *= 2)
        scale = words_max(scale, words_swap(scale, distance));
    const word_bytes codes = words_narrow(code_of(c->divisors >> array & 1, bf16, coarse, scale));
    const uint32_t scales = words_firsts(scale);
    memcpy(codes_at(data, place), &codes, blocks * FO_INT8_BLOCK);
    memcpy(scale_at(data, place), &scales, blocks);
}

/* `begin` starts a block. A last block that is not full has zeros for the rest, and keeps them. */
FO_INLINE void recode_tile(const coefficients *shared, int array, void *data, int64_t begin,
                           int64_t end, char *tile, bool expanding) {
    const coefficients c = *shared;
    for (int64_t index = begin; index < end;) {
        char *part = tile + 2 * (index - begin);
        if (index % FO_INT8_ROW == 0 && index + FO_INT8_ROW <= end) {
            char *row = (char *)codes_at(data, index);
            FO_UNROLL
            for (int64_t i = 0; i < FO_INT8_ROW; i += FO_WORDS) {
                if (expanding) expand_blocks(row, i, part + 2 * i, BLOCKS);
                else compress_blocks(&c, array, row, i, index + i, part + 2 * i, BLOCKS);
            }
            index += FO_INT8_ROW;
        } else {
            if (expanding) expand_blocks(data, index, part, 1);
            else compress_blocks(&c, array, data, index, index, part, 1);
            index += FO_INT8_BLOCK;
        }
    }
}

static void expand_tile(const coefficients *c, int array, void *data, int64_t begin, int64_t end,
                        char *tile) {
    recode_tile(c, array, data, begin, end, tile, true);
}

static void compress_tile(const coefficients *c, int array, void *data, int64_t begin, int64_t end,
                          char *tile) {
    recode_tile(c, array, data, begin, end, tile, false);
}
