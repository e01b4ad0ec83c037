/* int8 state on CUDA: a thread has one block. A warp's codes, and its scales, fill whole sectors.
 */
#pragma once

#include "cuda/packets.h"

/* Chunks need no counters, so a thread's copy of its tensor has the scales' addresses there. */
enum { SCALES_SHIFT = FO_ARRAYS - FO_STATE };
static_assert(FO_ARRAYS + FO_MAX_STATES <= FO_OPERANDS, "no room for the scales");

FO_INLINE char *codes_at(const fo_tensor *tensor, int array, int64_t index) {
    char *codes = (char *)tensor->data[array] + index;
    FO_ASSUME_GLOBAL(codes);
    return codes;
}

FO_INLINE uint8_t *scale_at(const fo_tensor *tensor, int array, int64_t index) {
    // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): only states are blocked
    uint8_t *scale = (uint8_t *)tensor->data[array + SCALES_SHIFT];
    scale += (uint64_t)index / FO_INT8_BLOCK;
    FO_ASSUME_GLOBAL(scale);
    return scale;
}

enum { PAIRS = FO_INT8_BLOCK / 2 };

/* A block as it is stored: its codes, then its scale. */
FO_INLINE fo_packet load_block(const fo_tensor *tensor, int array, int64_t index) {
    const half_packet codes = *(const half_packet *)codes_at(tensor, array, index);
    const fo_packet block = {{codes.word[0], codes.word[1], *scale_at(tensor, array, index), 0}};
    return block;
}

#if FO_MASTER_OR_INT8
/* Its values' upper halves, which is a packet of bf16. */
FO_INLINE fo_packet expand_block(int rule, int array, fo_packet block) {
    fo_packet halves = {{0}};
    FO_EACH (pair, PAIRS)
        halves.word[pair] =
            decode_int8(rule_divides(rule, array), words_widen(block.word[pair / 2], pair % 2),
                        words_of(block.word[2]));
    return halves;
}

/* The upper halves of what round_for_int8 gives. */
FO_INLINE fo_packet round_block(const coefficients *c, int64_t index, vec (*values)[FO_ARRAYS],
                                int array) {
    vec_bits bits[FO_INT8_BLOCK];
    FO_EACH (lane, FO_INT8_BLOCK)
        bits[lane] =
            round_for_int8(values[lane][array], c->seed, noise_phase(index) + noise_phase(lane));
    fo_packet rounded = {{0}};
    FO_EACH (pair, PAIRS) rounded.word[pair] = words_pair(bits[pair * 2L], bits[pair * 2 + 1]);
    return rounded;
}

FO_INLINE void store_block(int rule, const coefficients *c, const fo_tensor *tensor, int array,
                           int64_t index, fo_packet rounded) {
    words codes[PAIRS], largest = 0;
    FO_EACH (pair, PAIRS) largest = words_max(largest, finite_level(rounded.word[pair]));
    const words top = words_max(largest, largest << 16 | largest >> 16) & words_of(~7U);
    FO_EACH (pair, PAIRS)
        codes[pair] =
            encode_int8(rule_divides(rule, array), rounded.word[pair], top, c->underflow_depth);
    const half_packet block = {
        {words_narrow(codes[0], codes[1]), words_narrow(codes[2], codes[3])}};
    *(half_packet *)codes_at(tensor, array, index) = block;
    *scale_at(tensor, array, index) = (uint8_t)(top >> 3);
}
#endif
