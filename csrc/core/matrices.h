/* The geometry of a tensor with a state for each row: a stack of matrices, cut into bands of rows
 * and strips of columns so that every sum has fixed parts. Its scratch space holds, as `real`s,
 *
 *     in the rows' array     [strip][matrix][row] sums of squares, and if it has columns then
 *                            [matrix][row] new states and [matrix][band] sums of those
 *     in the columns' array  [band][matrix][column] sums of squares
 *
 * The first slice of each ends up as the factors that the rule multiplies. */
#pragma once

#include "fused_optim/job.h"
#include "lanes/compiler.h"

enum { FO_BAND = 128, FO_ROW_FACTORS = FO_STATE, FO_COLUMN_FACTORS };

FO_INLINE bool has_columns(const fo_tensor *tensor) { return tensor->data[FO_STORED_COLUMNS]; }

/* The arrays through which a tensor's rule sees its rows and columns. */
FO_INLINE unsigned factor_arrays(const fo_tensor *tensor) {
    if (tensor->form != FO_MATRICES) return 0;
    return FO_BIT(FO_ROW_FACTORS) | (has_columns(tensor) ? FO_BIT(FO_COLUMN_FACTORS) : 0);
}

typedef struct {
    int64_t count, rows, columns, bands, strips;
} fo_matrices;

/* With a sparse gradient and no state for columns it is one matrix, of the rows that the tensor's
 * chunks cover. */
FO_INLINE fo_matrices matrices_of(const fo_axis *axes, const fo_tensor *tensor) {
    const int64_t columns = axes[tensor->first_axis].size, lines = tensor->size / columns;
    const bool stacked = has_columns(tensor) || !tensor->sparse;
    const int64_t rows = stacked ? axes[tensor->first_axis + 1].size : lines;
    const fo_matrices stack = {stacked ? lines / rows : 1, rows, columns,
                               (rows + FO_BAND - 1) / FO_BAND, (columns + FO_BAND - 1) / FO_BAND};
    return stack;
}

FO_INLINE int64_t row_scratch_size(const fo_tensor *tensor, const fo_matrices *m) {
    return m->count * (m->strips * m->rows + (has_columns(tensor) ? m->rows + m->bands : 0));
}
FO_INLINE int64_t column_scratch_size(const fo_matrices *m) {
    return m->count * m->bands * m->columns;
}

/* Where a band or strip that starts at `first` ends. */
FO_INLINE int64_t band_end(int64_t first, int64_t limit) {
    return first + FO_BAND < limit ? first + FO_BAND : limit;
}
