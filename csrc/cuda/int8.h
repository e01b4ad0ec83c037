/* int8 state on CUDA: a thread expands a block to a packet of bf16, and compresses it again. */
#pragma once

#include "core/pipeline.h"
#include "cuda/launch.h"
#include "formats/int8.h"

typedef struct __attribute__((aligned(8), may_alias)) {
    uint32_t word[2];
} block_codes;

enum { PAIRS = FO_INT8_BLOCK / 2 };

FO_INLINE bool is_blocked(fo_pass pass, const fo_tensor *tensor, int array) {
    return FO_MASTER_OR_INT8 && !rule_has(pass.rule, FO_ROW_STATE) &&
           (FO_BIT(array) & FO_STATE_BITS) && pass_knows(pass, array) &&
           (tensor->blocked & FO_BIT(array));
}

/* A block as it is stored: its codes, then its scale. */
FO_INLINE fo_packet load_block(void *data, int64_t index) {
    FO_ASSUME_GLOBAL(data);
    const block_codes codes = *(const block_codes *)codes_at(data, index);
    const fo_packet block = {{codes.word[0], codes.word[1], *scale_at(data, index), 0}};
    return block;
}

FO_INLINE fo_packet expand_block(fo_packet block) {
    fo_packet bf16 = {{0}};
    FO_EACH (pair, PAIRS)
        bf16.word[pair] =
            code_to_bf16(words_widen(block.word[pair / 2], pair % 2), words_of(block.word[2]));
    return bf16;
}

FO_INLINE void store_block(const coefficients *c, int array, void *data, int64_t index,
                           fo_packet bf16) {
    FO_ASSUME_GLOBAL(data);
    words coarse[PAIRS], codes[PAIRS], largest = 0;
    FO_EACH (pair, PAIRS) {
        coarse[pair] =
            coarse_magnitude(c->seed, array, bf16.word[pair], (uint32_t)index + 2 * pair);
        largest = words_max(largest, coarse[pair]);
    }
    const words scale = words_shift_right(words_max(largest, largest << 16 | largest >> 16), 3);
    FO_EACH (pair, PAIRS)
        codes[pair] = code_of(c->divisors >> array & 1, bf16.word[pair], coarse[pair], scale);
    const block_codes block = {
        {words_narrow(codes[0], codes[1]), words_narrow(codes[2], codes[3])}};
    *(block_codes *)codes_at(data, index) = block;
    *scale_at(data, index) = (uint8_t)scale;
}
