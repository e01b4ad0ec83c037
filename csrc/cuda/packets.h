/* Moves one thread's elements between memory and registers, 16 bytes at a time. */
#pragma once

#include "core/pipeline.h"
#include "cuda/launch.h"

/* Elements that a thread handles at once: one packet of the narrowest format in the layout. */
enum { WIDTH = FO_DOUBLE ? 2 : FO_THIS_LAYOUT == FO_LAYOUT_f32 ? 4 : 8 };
enum {
    MOST_PACKETS = FO_THIS_LAYOUT == FO_LAYOUT_mixed || FO_THIS_LAYOUT == FO_LAYOUT_f16 ? 2 : 1
};

/* A bundle of fp32 may be two packets, each of which fills half of the sectors that a warp touches.
 * Caches mend that, but the link to offloaded state has none. There a thread takes two half
 * bundles, this far apart, and every move of a warp is one run of bytes. */
enum { SPLIT = FO_BLOCK_THREADS * WIDTH / 2 };

typedef struct __attribute__((aligned(8), may_alias)) {
    uint32_t word[2];
} half_packet;

/* WIDTH elements of one array, as stored. Every index is a constant, so it lives in registers. */
typedef struct {
    fo_packet packet[MOST_PACKETS];
} bundle;

#ifdef __CUDACC__
#include <cuda_bf16.h>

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

FO_INLINE void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}

/* One instruction rounds both. */
FO_INLINE uint32_t nearest_pair(int format, float low, float high) {
    const __nv_bfloat162_raw bf16 = __floats2bfloat162_rn(low, high);
    const __half2_raw f16 = __floats2half2_rn(low, high);
    return format == FO_BF16 ? bf16.x | bf16.y << 16 : f16.x | f16.y << 16;
}
#else
FO_INLINE fo_packet load_packet(const char *from) { return *(const fo_packet *)from; }
FO_INLINE void store_packet(char *to, fo_packet x) { *(fo_packet *)to = x; }
FO_INLINE void prefetch(const void *address) {}
#if !FO_DOUBLE
FO_INLINE uint32_t nearest_pair(int format, float low, float high) {
    return encode_nearest(format, low) | (uint32_t)encode_nearest(format, high) << 16;
}
#endif
#endif

typedef uint32_t __attribute__((may_alias)) any_word;
typedef uint16_t __attribute__((may_alias)) any_half;

/* For these two, a packet is four words, or with `odd` a half, three words and a half. */
FO_INLINE fo_packet load_unaligned(const char *from, bool odd) {
    FO_ASSUME_GLOBAL(from);
    fo_packet x = {{0}};
    if (!odd) {
        FO_EACH (i, 4) x.word[i] = ((const any_word *)from)[i];
        return x;
    }
    x.word[0] = ((const any_half *)from)[0];
    FO_EACH (i, 3) {
        const uint32_t middle = ((const any_word *)(from + 2))[i];
        x.word[i] |= middle << 16;
        x.word[i + 1] = middle >> 16;
    }
    x.word[3] |= (uint32_t)((const any_half *)from)[7] << 16;
    return x;
}

FO_INLINE void store_unaligned(char *to, fo_packet x, bool odd) {
    FO_ASSUME_GLOBAL(to);
    if (!odd) {
        FO_EACH (i, 4) ((any_word *)to)[i] = x.word[i];
        return;
    }
    ((any_half *)to)[0] = (uint16_t)x.word[0];
    FO_EACH (i, 3) ((any_word *)(to + 2))[i] = x.word[i] >> 16 | x.word[i + 1] << 16;
    ((any_half *)to)[7] = (uint16_t)(x.word[3] >> 16);
}

/* Weights and gradients are often views of a flat buffer, at any offset. State seldom is. */
FO_INLINE bool is_unaligned(const fo_tensor *tensor, int array) {
    return array < FO_STATE && (uintptr_t)tensor->data[array] % sizeof(fo_packet) != 0;
}

FO_INLINE bool is_odd(const fo_tensor *tensor, int array) {
    return format_bytes(format_of(tensor->format, array)) == 2 &&
           (uintptr_t)tensor->data[array] % 4 != 0;
}

FO_INLINE bool has_packet(const fo_tensor *tensor, int array, int packet) {
    return packet == 0 || format_of(tensor->format, array) == FO_F32;
}

FO_INLINE char *address_of(const fo_tensor *tensor, int array, int64_t offset) {
    return (char *)tensor->data[array] + offset * format_bytes(format_of(tensor->format, array));
}

FO_INLINE bundle load_bundle(const fo_tensor *tensor, int array, int64_t offset, bool split) {
    const char *from = address_of(tensor, array, offset);
    bundle stored = {{{{0}}}};
    if (split && !has_packet(tensor, array, 1)) {
        FO_ASSUME_GLOBAL(from);
        const half_packet low = *(const half_packet *)from,
                          high = *(const half_packet *)(from + SPLIT * 2L);
        const fo_packet both = {{low.word[0], low.word[1], high.word[0], high.word[1]}};
        stored.packet[0] = both;
        return stored;
    }
    FO_EACH (i, MOST_PACKETS) {
        if (!has_packet(tensor, array, i)) continue;
        stored.packet[i] = __builtin_expect(is_unaligned(tensor, array), 0)
                               ? load_unaligned(from, is_odd(tensor, array))
                               : load_packet(from);
        from += split ? SPLIT * sizeof(float) : sizeof(fo_packet);
    }
    return stored;
}

FO_INLINE void store_bundle(const fo_tensor *tensor, int array, int64_t offset, bool split,
                            const bundle *stored) {
    char *to = address_of(tensor, array, offset);
    if (split && !has_packet(tensor, array, 1)) {
        FO_ASSUME_GLOBAL(to);
        const uint32_t *word = stored->packet[0].word;
        const half_packet low = {{word[0], word[1]}}, high = {{word[2], word[3]}};
        *(half_packet *)to = low;
        *(half_packet *)(to + SPLIT * 2L) = high;
        return;
    }
    FO_EACH (i, MOST_PACKETS) {
        if (!has_packet(tensor, array, i)) continue;
        if (__builtin_expect(is_unaligned(tensor, array), 0))
            store_unaligned(to, stored->packet[i], is_odd(tensor, array));
        else store_packet(to, stored->packet[i]);
        to += split ? SPLIT * sizeof(float) : sizeof(fo_packet);
    }
}

/* Whether the arrays of a pass are dense, and its state is aligned. */
FO_INLINE bool lies_in_packets(fo_pass pass, const fo_tensor *tensor) {
    uintptr_t addresses = 0;
    FO_EACH (array, FO_ARRAYS)
        if (array >= FO_STATE && pass_knows(pass, array))
            addresses |= (uintptr_t)tensor->data[array];
    return !tensor->strided && addresses % sizeof(fo_packet) == 0;
}

/* Formats and roundings are told apart once for each bundle, not for each element. */
FO_INLINE void unpack(const bundle *stored, int format, vec (*values)[FO_ARRAYS], int array) {
    if (format_bytes(format) == sizeof(vec)) {
        vec lanes[WIDTH];
        memcpy(lanes, stored, sizeof(bundle));
        FO_EACH (lane, WIDTH) values[lane][array] = lanes[lane];
        return;
    }
#if !FO_DOUBLE
    const uint32_t *pairs = stored->packet[0].word;
    if (format == FO_BF16) {
        FO_EACH (lane, WIDTH)
            values[lane][array] = vec_from_bf16((vec_halves)(pairs[lane / 2] >> lane % 2 * 16));
    } else {
        FO_EACH (lane, WIDTH)
            values[lane][array] = vec_from_f16((vec_halves)(pairs[lane / 2] >> lane % 2 * 16));
    }
#endif
}

#if !FO_DOUBLE
/* `format` is a constant. */
FO_INLINE fo_packet pack_halves(int format, int rule, const coefficients *c, int64_t index,
                                bool split, vec (*values)[FO_ARRAYS], int array) {
    fo_packet halves = {{0}};
    if (rounds_to_nearest(rule, c, array)) {
        FO_EACH (pair, WIDTH / 2)
            halves.word[pair] =
                nearest_pair(format, values[pair * 2L][array], values[pair * 2 + 1][array]);
    } else {
        const vec_bits phases[] = {noise_phase(index),
                                   noise_phase(index + (split ? SPLIT : WIDTH / 2))};
        FO_EACH (lane, WIDTH)
            halves.word[lane / 2] |=
                (uint32_t)encode_array(rule, c, array, format, values[lane][array],
                                       phases[lane / (WIDTH / 2)] + noise_phase(lane % (WIDTH / 2)))
                << lane % 2 * 16;
    }
    return halves;
}
#endif

FO_INLINE bundle pack(int format, int rule, const coefficients *c, int64_t index, bool split,
                      vec (*values)[FO_ARRAYS], int array) {
    bundle stored = {{{{0}}}};
    if (format_bytes(format) == sizeof(vec)) {
        vec lanes[WIDTH];
        FO_EACH (lane, WIDTH) lanes[lane] = values[lane][array];
        memcpy(&stored, lanes, sizeof stored);
        return stored;
    }
#if !FO_DOUBLE
    stored.packet[0] = format == FO_BF16
                           ? pack_halves(FO_BF16, rule, c, index, split, values, array)
                           : pack_halves(FO_F16, rule, c, index, split, values, array);
#endif
    return stored;
}
