/* Access to single elements, wherever they lie: for CUDA's tails and strides, and for factors.h. */
#pragma once

#include "core/sparse.h"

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

/* The entries for one element, added in the order in which they were given. */
FO_INLINE vec load_sparse(const fo_sparse *sparse, const void *values, int64_t index) {
    const int64_t row = index / sparse->width, column = index - row * sparse->width;
    const int64_t end = first_entry_from(sparse, row + 1);
    vec sum = vec_splat(0);
    for (int64_t entry = first_entry_from(sparse, row); entry < end; entry++)
        sum += load_element(values, sparse->format, sparse->order[entry] * sparse->width + column);
    return sum;
}

/* All but int8 state, which comes in blocks. */
FO_INLINE void load_elements(fo_pass pass, const coefficients *c, const fo_plan *plan,
                             const fo_tensor *tensor, int64_t index, const int64_t *offsets,
                             vec *values) {
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++) {
        values[array] = vec_splat(0);
        if (!pass_reads(pass, c, array) || (!FO_PLAIN && (tensor->compact & FO_BIT(array))))
            continue;
        if (!FO_PLAIN && array == FO_GRAD && tensor->sparse)
            values[array] =
                load_sparse(sparse_of(plan->sparse, tensor), tensor->data[array], index);
        else
            values[array] =
                load_element(tensor->data[array], format_of(tensor->format, array), offsets[array]);
    }
}
