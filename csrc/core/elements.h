/* Loads and stores single elements, and runs of them that fill at most a vec. */
#pragma once

#include "core/pipeline.h"

/* Copies `count` values. A whole vec of them has a loop of its own, which becomes one move. */
#define COPY_LANES(to, from, count)                                           \
    if (FO_LANES == 1 || (count) == FO_LANES) {                               \
        FO_EACH (lane, FO_LANES) (to)[lane] = (from)[lane];                   \
    } else {                                                                  \
        for (int lane = 0; lane < (count); lane++) (to)[lane] = (from)[lane]; \
    }

/* The elements are in the first lanes, and the others are zero. */
FO_INLINE vec load_run(const void *data, int format, int64_t offset, int count) {
#if !FO_DOUBLE
    if (format != FO_F32) {
        uint16_t halves[FO_LANES] = {0};
        COPY_LANES(halves, (const uint16_t *)data + offset, count)
        vec_halves stored;
        memcpy(&stored, halves, sizeof stored);
        return decode_half(format, stored);
    }
#endif
    real lanes[FO_LANES] = {0};
    COPY_LANES(lanes, (const real *)data + offset, count)
    return vec_of_lanes(lanes);
}

FO_INLINE vec load_element(const void *data, int format, int64_t offset) {
    return load_run(data, format, offset, 1);
}

FO_INLINE void store_reals(real *to, int count, vec x) {
    real lanes[FO_LANES];
    memcpy(lanes, &x, sizeof lanes);
    COPY_LANES(to, lanes, count)
}

/* `index` is the first element's number, which seeds rounding, and `offset` its place in `data`. */
FO_INLINE void store_run(int rule, const coefficients *c, int array, void *data, int format,
                         int64_t offset, int64_t index, int count, vec x) {
#if !FO_DOUBLE
    if (format != FO_F32) {
        const vec_halves stored = encode_array(rule, c, array, format, x, noise_phase(index));
        uint16_t halves[FO_LANES];
        memcpy(halves, &stored, sizeof halves);
        COPY_LANES((uint16_t *)data + offset, halves, count)
        return;
    }
#endif
    store_reals((real *)data + offset, count, x);
}
