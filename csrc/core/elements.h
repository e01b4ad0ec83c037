/* Access to single elements, wherever they lie: for CUDA's tails and strides, and for factors.h. */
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

/* Where element `index` lies in each array. */
FO_INLINE void find_offsets(const fo_plan *plan, const fo_tensor *tensor, int64_t index,
                            int64_t *offsets) {
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++)
        offsets[array] = tensor->strided & FO_BIT(array) ? 0 : index;
    FO_NO_UNROLL
    for (int i = 0; tensor->strided && i < tensor->axis_count; i++) {
        const fo_axis *axis = &plan->axes[tensor->first_axis + i];
        const int64_t position = index % axis->size;
        index /= axis->size;
        FO_UNROLL
        for (int array = 0; array < FO_ARRAYS; array++)
            if (tensor->strided & FO_BIT(array)) offsets[array] += position * axis->stride[array];
    }
}

FO_INLINE void load_elements(fo_pass pass, const coefficients *c, const fo_tensor *tensor,
                             const int64_t *offsets, vec *values) {
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++)
        values[array] = pass_reads(pass, c, array)
                            ? load_element(tensor->data[array], format_of(tensor->format, array),
                                           offsets[array])
                            : vec_splat(0);
}
