/* Reads a thread's inputs: a bundle where the arrays allow it, and else one element. */
#pragma once

#include "core/factors.h"
#include "cuda/int8.h"
#include "cuda/packets.h"
#include "cuda/sparse.h"

/* A copy, so that stores to the arrays do not force it to be read again. Factors have their own
 * loads, and so do not count as strided. */
FO_INLINE fo_tensor local_tensor(const fo_plan *plan, int32_t which) {
    fo_tensor tensor = plan->tensors[which];
    tensor.strided &= ~factor_arrays(&tensor);
    FO_EACH (state, FO_MAX_STATES)
        tensor.data[FO_STATE + state + SCALES_SHIFT] =
            FO_MASTER_OR_INT8 && tensor.blocked ? plan->scales[tensor.scales].of_state[state]
                                                : NULL;
    return tensor;
}

FO_INLINE bool has_factors(fo_pass pass, const fo_tensor *tensor) {
    return rule_has(pass.rule, FO_ROW_STATE) && tensor->form == FO_MATRICES;
}

FO_INLINE bool loads_array(fo_pass pass, const coefficients *c, const fo_tensor *tensor,
                           int array) {
    const bool is_factor = array == FO_ROW_FACTORS ||
                           (array == FO_COLUMN_FACTORS && rule_has(pass.rule, FO_COLUMN_STATE));
    return pass_reads(pass, c, array) && !(is_factor && has_factors(pass, tensor));
}

/* Whether every bundle lies in one row of the gradient, if that is sparse. */
FO_INLINE bool rows_hold_bundles(const fo_plan *plan, const fo_tensor *tensor) {
    return FO_NO_ELEMENT_STAGES || !tensor->sparse ||
           sparse_of(plan->sparse, tensor)->width % WIDTH == 0;
}

FO_INLINE bool splits_bundles(fo_pass pass, const fo_plan *plan, const fo_tensor *tensor) {
    return MOST_PACKETS == 2 && !pass.measuring && !rule_has(pass.rule, FO_ROW_STATE) &&
           plan->offloads && !tensor->sparse && !tensor->blocked &&
           !is_unaligned(tensor, FO_PARAM) && !is_unaligned(tensor, FO_GRAD);
}

typedef struct {
    real row[WIDTH], column[WIDTH];
} factors;

/* `count` is a constant. */
FO_INLINE factors load_factors(fo_pass pass, const fo_plan *plan, const fo_tensor *tensor, place at,
                               int count) {
    const bool by_entry = !FO_NO_ELEMENT_STAGES && !rule_has(pass.rule, FO_COLUMN_STATE) &&
                          covers_only_rows(tensor, sparse_of(plan->sparse, tensor));
    const int64_t index = by_entry ? at.grad : at.index;
    const fo_axis *axes = plan->axes + tensor->first_axis;
    const int64_t columns = axes[0].size, rows = axes[1].size, line = index / columns;
    const int64_t matrix = line < rows ? 0 : line / rows;
    const real *of_row = row_scratch(tensor) + line;
    const real *of_columns = column_scratch(tensor) + matrix * columns;
    FO_ASSUME_GLOBAL(of_row);
    if (rule_has(pass.rule, FO_COLUMN_STATE)) FO_ASSUME_GLOBAL(of_columns);
    int64_t column = index - line * columns, row = line - matrix * rows;
    const bool by_column = rule_has(pass.rule, FO_COLUMN_STATE);
    factors found = {{0}};
    if (column + count <= columns) {
        FO_EACH (i, count) {
            found.row[i] = *of_row;
            if (by_column) found.column[i] = of_columns[column + i];
        }
        return found;
    }
    FO_EACH (i, count) {
        found.row[i] = *of_row;
        if (by_column) found.column[i] = of_columns[column];
        if (++column < columns) continue;
        column = 0;
        of_row++;
        if (++row < rows) continue;
        row = 0;
        of_columns += columns;
    }
    return found;
}

FO_INLINE void place_factors(fo_pass pass, const factors *found, vec (*values)[FO_ARRAYS],
                             int count) {
    FO_EACH (i, count) {
        values[i][FO_ROW_FACTORS] = found->row[i];
        if (rule_has(pass.rule, FO_COLUMN_STATE)) values[i][FO_COLUMN_FACTORS] = found->column[i];
    }
}

/* The loads alone. Nothing waits for them before unpack_bundles. */
FO_INLINE void load_bundles(fo_pass pass, const coefficients *c, const fo_tensor *tensor, place at,
                            bundle *stored) {
    FO_EACH (turn, FO_ARRAYS) {
        const int array = FO_ARRAYS - 1 - turn; /* an unaligned array is waited for, so goes last */
        const bundle zeros = {{{{0}}}};
        stored[array] = zeros;
        if (!loads_array(pass, c, tensor, array)) continue;
        if (is_blocked(pass, tensor->blocked, array))
            stored[array].packet[0] = load_block(tensor, array, at.index);
        else
            stored[array] =
                load_bundle(tensor, array, array == FO_GRAD ? at.grad : at.index, at.split);
    }
}

FO_INLINE void prefetch_bundles(fo_pass pass, const coefficients *c, const fo_tensor *tensor,
                                int64_t index) {
    FO_EACH (array, FO_ARRAYS) {
        if (!loads_array(pass, c, tensor, array)) continue;
        const bool blocked = is_blocked(pass, tensor->blocked, array);
        prefetch(blocked ? codes_at(tensor, array, index) : address_of(tensor, array, index));
        if (blocked) prefetch(scale_at(tensor, array, index));
    }
}

FO_INLINE void unpack_bundles(fo_pass pass, const fo_tensor *tensor, bundle *stored,
                              vec (*values)[FO_ARRAYS]) {
    FO_EACH (array, FO_ARRAYS) {
        const bool blocked = is_blocked(pass, tensor->blocked, array);
#if FO_MASTER_OR_INT8
        if (blocked)
            stored[array].packet[0] = expand_block(pass.rule, array, stored[array].packet[0]);
#endif
        unpack(&stored[array], blocked ? FO_BF16 : format_of(tensor->format, array), values, array);
    }
}

/* Where one element lies in each array. */
FO_INLINE void find_offsets(const fo_plan *plan, const fo_tensor *tensor, place at,
                            int64_t *offsets) {
    FO_EACH (array, FO_ARRAYS) offsets[array] = array == FO_GRAD ? at.grad : at.index;
    FO_EACH (array, FO_ARRAYS)
        if (tensor->strided & FO_BIT(array)) offsets[array] = 0;
    FO_NO_UNROLL
    for (int i = 0; tensor->strided && i < tensor->axis_count; i++) {
        const fo_axis *axis = &plan->axes[tensor->first_axis + i];
        const int64_t position = at.index % axis->size;
        at.index /= axis->size;
        FO_EACH (array, FO_ARRAYS)
            if (tensor->strided & FO_BIT(array)) offsets[array] += position * axis->stride[array];
    }
}

/* All but factors, and int8 state, which comes in blocks. */
FO_INLINE void load_elements(fo_pass pass, const coefficients *c, const fo_tensor *tensor,
                             const int64_t *offsets, vec *values) {
    FO_EACH (array, FO_ARRAYS)
        values[array] =
            loads_array(pass, c, tensor, array) && !is_blocked(pass, tensor->blocked, array)
                ? load_element(tensor->data[array], format_of(tensor->format, array),
                               offsets[array])
                : 0;
}
