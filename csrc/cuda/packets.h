/* Moves one thread's elements between memory and registers, 16 bytes at a time. */
#pragma once

#include "core/compact.h"
#include "cuda/launch.h"

/* Elements that a thread handles at once: one packet of the narrowest format in the layout. */
enum { WIDTH = FO_DOUBLE ? 2 : FO_THIS_LAYOUT == FO_LAYOUT_f32 ? 4 : 8 };
enum {
    MOST_PACKETS = FO_THIS_LAYOUT == FO_LAYOUT_mixed || FO_THIS_LAYOUT == FO_LAYOUT_f16 ? 2 : 1
};

/* WIDTH elements of one array, as stored. Every index is a constant, so it lives in registers. */
typedef struct {
    fo_packet packet[MOST_PACKETS];
} bundle;

#ifdef __CUDACC__
/* Addresses come from a table, so nvcc must be told that they are global and move as one piece. */
FO_INLINE fo_packet load_packet(const char *from) {
    FO_ASSUME_GLOBAL(from);
    const uint4 x = *(const uint4 *)from;
    const fo_packet packet = {{x.x, x.y, x.z, x.w}};
    return packet;
}

FO_INLINE void store_packet(char *to, fo_packet x) {
    __stwb((uint4 *)to, make_uint4(x.word[0], x.word[1], x.word[2], x.word[3]));
}
#else
FO_INLINE fo_packet load_packet(const char *from) { return *(const fo_packet *)from; }
FO_INLINE void store_packet(char *to, fo_packet x) { *(fo_packet *)to = x; }
#endif

FO_INLINE bundle load_bundle(const void *data, int format, int64_t index) {
    const char *from = (const char *)data + index * format_bytes(format);
    bundle stored = {{{{0}}}};
    stored.packet[0] = load_packet(from);
    if (MOST_PACKETS == 2 && format == FO_F32)
        stored.packet[MOST_PACKETS - 1] = load_packet(from + sizeof(fo_packet));
    return stored;
}

FO_INLINE void store_bundle(void *data, int format, int64_t index, const bundle *stored) {
    char *to = (char *)data + index * format_bytes(format);
    store_packet(to, stored->packet[0]);
    if (MOST_PACKETS == 2 && format == FO_F32)
        store_packet(to + sizeof(fo_packet), stored->packet[MOST_PACKETS - 1]);
}

FO_INLINE uint32_t byte_of(fo_packet packet, int lane) {
    return packet.word[lane / 4] >> (lane % 4 * 8) & 0xFFU;
}

FO_INLINE uint32_t half_of(fo_packet packet, int lane) {
    return packet.word[lane / 2] >> (lane % 2 * 16) & 0xFFFFU;
}

/* Formats are told apart once for each bundle, not for each element. */
FO_INLINE void unpack(const bundle *stored, int format, vec *lanes) {
    if (format_bytes(format) == sizeof(vec)) {
        memcpy(lanes, stored, sizeof(bundle));
        return;
    }
#if !FO_DOUBLE
    FO_UNROLL
    for (int known = FO_BF16; known <= FO_F16; known++) {
        if (format != known) continue;
        FO_UNROLL
        for (int lane = 0; lane < WIDTH; lane++)
            lanes[lane] = decode_half(known, (vec_halves)half_of(stored->packet[0], lane));
    }
#endif
}

FO_INLINE bundle pack(int rule, const coefficients *c, int array, int format, int64_t index,
                      const vec *lanes) {
    bundle stored = {{{{0}}}};
    if (format_bytes(format) == sizeof(vec)) {
        memcpy(&stored, lanes, sizeof(bundle));
        return stored;
    }
#if !FO_DOUBLE
    FO_UNROLL
    for (int known = FO_BF16; known <= FO_F16; known++) {
        if (format != known) continue;
        FO_UNROLL
        for (int lane = 0; lane < WIDTH; lane++)
            stored.packet[0].word[lane / 2] |=
                (uint32_t)encode_array(rule, c, array, known, lanes[lane],
                                       noise_phase(index + lane))
                << (lane % 2 * 16);
    }
#endif
    return stored;
}

typedef struct __attribute__((aligned(8), may_alias)) {
    uint32_t word[2];
} block_codes;

/* A block of int8 state as it is stored: its codes, then its scale. */
FO_INLINE fo_packet load_block(void *data, int64_t index) {
    FO_ASSUME_GLOBAL(data);
    const block_codes codes = *(const block_codes *)codes_at(data, index);
    const fo_packet block = {{codes.word[0], codes.word[1], *scale_at(data, index), 0}};
    return block;
}

FO_INLINE fo_packet expand_block(fo_packet block) {
    fo_packet bf16 = {{0}};
    FO_UNROLL
    for (int lane = 0; lane < FO_COMPACT_BLOCK; lane++)
        bf16.word[lane / 2] |= (code_to_bf16(byte_of(block, lane), block.word[2]) & 0xFFFFU)
                               << (lane % 2 * 16);
    return bf16;
}

FO_INLINE void store_block(const coefficients *c, int array, void *data, int64_t index,
                           fo_packet bf16) {
    FO_ASSUME_GLOBAL(data);
    words coarse[FO_COMPACT_BLOCK], scale = 0;
    FO_UNROLL
    for (int lane = 0; lane < FO_COMPACT_BLOCK; lane++) {
        coarse[lane] = coarse_magnitude(c, array, half_of(bf16, lane), (words)index + lane);
        scale = words_max(scale, coarse[lane] >> 3);
    }
    block_codes codes = {{0}};
    FO_UNROLL
    for (int lane = 0; lane < FO_COMPACT_BLOCK; lane++)
        codes.word[lane / 4] |= code_of(c, array, half_of(bf16, lane), coarse[lane], scale)
                                << (lane % 4 * 8);
    *(block_codes *)codes_at(data, index) = codes;
    *scale_at(data, index) = (uint8_t)scale;
}

FO_INLINE bool is_compact(fo_pass pass, const fo_tensor *tensor, int array) {
    return FO_THIS_LAYOUT == FO_LAYOUT_mixed && (FO_BIT(array) & FO_STATE_BITS) &&
           pass_knows(pass, array) && (tensor->compact & FO_BIT(array));
}
