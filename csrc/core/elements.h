/* Loads and stores single elements. */
#pragma once

#include "core/pipeline.h"

/* The element is in the first lane. */
FO_INLINE vec load_element(const void *data, int format, int64_t offset) {
#if !FO_DOUBLE
    if (format != FO_F32) {
        const vec_halves stored = {((const uint16_t *)data)[offset]};
        return decode_half(format, stored);
    }
#endif
    return vec_splat(((const real *)data)[offset]);
}

/* `index` is the element's number, which seeds its rounding, and `offset` its place in `data`. */
FO_INLINE void store_element(int rule, const coefficients *c, int array, void *data, int format,
                             int64_t offset, int64_t index, vec x) {
#if !FO_DOUBLE
    if (format != FO_F32) {
        const vec_halves stored = encode_array(rule, c, array, format, x, noise_phase(index));
        uint16_t first;
        memcpy(&first, &stored, sizeof first);
        ((uint16_t *)data)[offset] = first;
        return;
    }
#endif
    ((real *)data)[offset] = vec_first(x);
}
