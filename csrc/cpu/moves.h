/* Moves vecs to and from memory: whole ones, and the part of one that ends an array. */
#pragma once

#include "core/pipeline.h"

#ifndef FO_MASKED_MOVES
FO_INLINE vec vec_load_bytes(const void *from, int bytes) {
    vec x = vec_splat(0);
    memcpy(&x, from, (size_t)bytes);
    return x;
}

FO_INLINE void vec_store_bytes(void *to, vec x, int bytes) { memcpy(to, &x, (size_t)bytes); }
#endif

/* Moves `size` bytes if all lanes are in use, else the share of `lanes`. */
FO_INLINE void read_lanes(void *value, const char *from, size_t size, int lanes) {
    if (__builtin_constant_p(lanes) && lanes == FO_LANES) {
        memcpy(value, from, size);
    } else {
        const vec part = vec_load_bytes(from, (int)size / FO_LANES * lanes);
        memcpy(value, &part, size);
    }
}

FO_INLINE void write_lanes(char *to, const void *value, size_t size, int lanes) {
    if (__builtin_constant_p(lanes) && lanes == FO_LANES) {
        memcpy(to, value, size);
    } else {
        vec part = vec_splat(0);
        memcpy(&part, value, size);
        vec_store_bytes(to, part, (int)size / FO_LANES * lanes);
    }
}

/* The first `lanes` elements, in a format without blocks that is a constant. The rest are zero. */
FO_INLINE vec load_lanes(int format, const void *from, int lanes) {
#if !FO_DOUBLE
    if (format != FO_F32) {
        vec_halves stored;
        read_lanes(&stored, from, sizeof stored, lanes);
        return decode_half(format, stored);
    }
#endif
    vec x;
    read_lanes(&x, from, sizeof x, lanes);
    return x;
}

FO_INLINE void store_vec(real *to, vec x) { memcpy(to, &x, sizeof x); }
