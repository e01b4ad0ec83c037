/* Turns the squared gradients of a tensor's rows and columns into their state and factors.
 * Each back end takes those sums in its own way, in FO_SUM_SQUARES. */
#pragma once

#include "core/elements.h"
#include "core/matrices.h"
#include "core/sparse.h"

/* A factoring task is a list of independent items, dealt out to the tensor's chunks in
 * multiples of the `members` that share a chunk. */
typedef struct {
    int64_t begin, end;
} item_range;

FO_INLINE item_range items_of_chunk(const fo_plan *plan, int32_t tensor, int64_t chunk,
                                    int64_t items, int members) {
    const int64_t chunks = plan->chunk_starts[tensor + 1] - plan->chunk_starts[tensor];
    const int64_t share = (items + chunks * members - 1) / (chunks * members) * members,
                  end = (chunk + 1) * share;
    const item_range range = {chunk * share, end < items ? end : items};
    return range;
}

FO_INLINE real *row_scratch(const fo_tensor *tensor) {
    return (real *)tensor->data[FO_ROW_FACTORS];
}
FO_INLINE real *column_scratch(const fo_tensor *tensor) {
    return (real *)tensor->data[FO_COLUMN_FACTORS];
}
FO_INLINE real *band_sums(const fo_tensor *tensor, const fo_matrices *m) {
    return row_scratch(tensor) + m->count * m->strips * m->rows;
}

FO_INLINE double sum_of(const real *first, int64_t count, int64_t stride) {
    double sum = 0;
    FO_OVERLAP_LOADS
    for (int64_t i = 0; i < count; i++) sum += first[i * stride];
    return sum;
}

/* Advances the stored state of one row or column, and gives its factor. */
FO_INLINE real advance_line(int rule, const coefficients *c, const fo_tensor *tensor, int operand,
                            int64_t index, double mean_square, double mean_of_rows) {
    const int format = tensor->format[operand];
    fo_line line = {operand == FO_STORED_COLUMNS,
                    load_element(tensor->data[operand], format, index),
                    vec_splat((real)mean_square), vec_splat((real)mean_of_rows)};
    const vec factor = rule_advance_line(rule, &c->rule, &line);
    store_element(FO_RULE_norm, c, operand, tensor->data[operand], format, index, index,
                  line.state);
    return vec_first(factor);
}

/* FO_FINISH_ROWS: an item is one row of one matrix. */
FO_INLINE void finish_row(int rule, const coefficients *c, const fo_tensor *tensor,
                          const fo_sparse *sparse, const fo_matrices *m, int64_t item) {
    int64_t row = item;
    if (covers_only_rows(tensor, sparse)) {
        const int64_t each = sparse->width / m->columns, entry = item / each;
        if (repeats_row(sparse, entry)) return;
        row += (sparse->rows[entry] - entry) * each;
    }
    real *factor = row_scratch(tensor) + item;
    const double sum = sum_of(factor, m->strips, m->count * m->rows);
    *factor = advance_line(rule, c, tensor, FO_STORED_ROWS, row, sum / (double)m->columns, 0);
}

/* FO_SUM_BANDS: an item is one band of one matrix. */
FO_INLINE void sum_band_means(const fo_tensor *tensor, const fo_matrices *m, int64_t item) {
    const int64_t matrix = item / m->bands, first = item % m->bands * FO_BAND;
    band_sums(tensor, m)[item] = (real)sum_of(row_scratch(tensor) + matrix * m->rows + first,
                                              band_end(first, m->rows) - first, 1);
}

/* FO_FINISH_COLUMNS: an item is one column of one matrix. */
FO_INLINE void finish_column(int rule, const coefficients *c, const fo_tensor *tensor,
                             const fo_matrices *m, int64_t item) {
    real *factor = column_scratch(tensor) + item;
    const double rows = (double)m->rows, sum = sum_of(factor, m->bands, m->count * m->columns);
    const double mean_of_rows =
        sum_of(band_sums(tensor, m) + item / m->columns * m->bands, m->bands, 1) / rows;
    *factor = advance_line(rule, c, tensor, FO_STORED_COLUMNS, item, sum / rows, mean_of_rows);
}

/* Member `member` of `members` does its share of a chunk's items in one of those three tasks. */
FO_INLINE void finish_lines(const fo_task *task, const fo_plan *plan, const coefficients *c,
                            int32_t which, int64_t chunk, int member, int members) {
    const fo_task_kind kind = task->kind;
    const fo_tensor *tensor = &plan->tensors[which];
    const fo_matrices m = matrices_of(plan->axes, tensor);
    const int64_t each = kind == FO_FINISH_ROWS ? m.rows
                         : kind == FO_SUM_BANDS ? m.bands
                                                : m.columns;
    const item_range items = items_of_chunk(plan, which, chunk, m.count * each, members);
    for (int64_t item = items.begin + member; item < items.end; item += members) {
        if (kind == FO_FINISH_ROWS)
            finish_row(task->rule, c, tensor, sparse_of(plan->sparse, tensor), &m, item);
        else if (kind == FO_SUM_BANDS) sum_band_means(tensor, &m, item);
        else finish_column(task->rule, c, tensor, &m, item);
    }
}

FO_INLINE bool needs_factors(const coefficients *c, const fo_tensor *tensor) {
    return tensor->form == FO_MATRICES && (c->actions & FO_APPLY_RULE);
}
