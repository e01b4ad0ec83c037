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
FO_INLINE real *row_states(const fo_tensor *tensor, const fo_matrices *m) {
    return row_scratch(tensor) + m->count * m->strips * m->rows;
}
FO_INLINE real *band_sums(const fo_tensor *tensor, const fo_matrices *m) {
    return row_states(tensor, m) + m->count * m->rows;
}

FO_INLINE double sum_of(const real *first, int64_t count, int64_t stride) {
    double sum = 0;
    FO_OVERLAP_LOADS
    for (int64_t i = 0; i < count; i++) sum += first[i * stride];
    return sum;
}

/* Neighbouring rows or columns, one in each of the first `count` lanes. */
typedef struct {
    int64_t first;
    int count;
} line_run;

/* `sums` has `slices` partial sums for each line, `stride` apart, over `length` squares in all. */
FO_INLINE vec mean_squares(const real *sums, line_run lines, int64_t slices, int64_t stride,
                           int64_t length) {
    if (FO_LANES > 1 && slices == 1)
        return load_run(sums, FO_DOUBLE ? FO_F64 : FO_F32, lines.first, lines.count) / (real)length;
    real means[FO_LANES] = {0};
    for (int i = 0; i < lines.count; i++)
        means[i] = (real)(sum_of(sums + lines.first + i, slices, stride) / (double)length);
    return vec_of_lanes(means);
}

/* Advances their stored state, which it also leaves in `line`, and gives their factors. */
FO_INLINE vec advance_lines(int rule, const coefficients *c, const fo_tensor *tensor,
                            line_run lines, fo_line *line) {
    const int operand = line->is_column ? FO_STORED_COLUMNS : FO_STORED_ROWS;
    const int format = tensor->format[operand];
    line->state = load_run(tensor->data[operand], format, lines.first, lines.count);
    const vec factors = rule_advance_line(rule, &c->rule, line);
    store_run(FO_RULE_norm, c, operand, tensor->data[operand], format, lines.first, lines.first,
              lines.count, line->state);
    return factors;
}

/* FO_FINISH_ROWS: an item is one row of one matrix. */
FO_INLINE void finish_rows(int rule, const coefficients *c, const fo_tensor *tensor,
                           const fo_sparse *sparse, const fo_matrices *m, line_run items) {
    line_run rows = items;
    /* Back ends with more lanes update such a tensor row by row. */
    if (FO_LANES == 1 && covers_only_rows(tensor, sparse)) {
        const int64_t each = sparse->width / m->columns, entry = items.first / each;
        if (repeats_row(sparse, entry)) return;
        rows.first += (sparse->rows[entry] - entry) * each;
    }
    fo_line line = {false};
    line.mean_square =
        mean_squares(row_scratch(tensor), items, m->strips, m->count * m->rows, m->columns);
    store_reals(row_scratch(tensor) + items.first, items.count,
                advance_lines(rule, c, tensor, rows, &line));
    if (has_columns(tensor))
        store_reals(row_states(tensor, m) + items.first, items.count, line.state);
}

/* FO_SUM_BANDS: an item is one band of one matrix. */
FO_INLINE void sum_bands(const fo_tensor *tensor, const fo_matrices *m, line_run items) {
    int64_t matrix = items.first / m->bands, first = items.first % m->bands * FO_BAND;
    for (int i = 0; i < items.count; i++) {
        band_sums(tensor, m)[items.first + i] = (real)sum_of(
            row_states(tensor, m) + matrix * m->rows + first, band_end(first, m->rows) - first, 1);
        first = first + FO_BAND < m->rows ? first + FO_BAND : 0;
        matrix += first == 0;
    }
}

/* FO_FINISH_COLUMNS: an item is one column of one matrix. */
FO_INLINE void finish_columns(int rule, const coefficients *c, const fo_tensor *tensor,
                              const fo_matrices *m, line_run items) {
    fo_line line = {true};
    /* Each matrix fills the lanes from its first column on. */
    int64_t matrix = items.first / m->columns;
    for (int64_t lane = 0; lane < items.count; lane = ++matrix * m->columns - items.first) {
        const double sum = sum_of(band_sums(tensor, m) + matrix * m->bands, m->bands, 1);
        line.mean_of_rows = vec_select(vec_iota() < (real)lane, line.mean_of_rows,
                                       vec_splat((real)(sum / (double)m->rows)));
    }
    line.mean_square =
        mean_squares(column_scratch(tensor), items, m->bands, m->count * m->columns, m->rows);
    store_reals(column_scratch(tensor) + items.first, items.count,
                advance_lines(rule, c, tensor, items, &line));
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
    const int together = members * FO_LANES;
    const item_range all = items_of_chunk(plan, which, chunk, m.count * each, together);
    for (int64_t item = all.begin + (int64_t)member * FO_LANES; item < all.end; item += together) {
        const line_run items = {item, all.end - item < FO_LANES ? (int)(all.end - item) : FO_LANES};
        if (kind == FO_FINISH_ROWS)
            finish_rows(task->rule, c, tensor, sparse_of(plan->sparse, tensor), &m, items);
        else if (kind == FO_SUM_BANDS) sum_bands(tensor, &m, items);
        else finish_columns(task->rule, c, tensor, &m, items);
    }
}

FO_INLINE bool needs_factors(const coefficients *c, const fo_tensor *tensor) {
    return tensor->form == FO_MATRICES && (c->actions & FO_APPLY_RULE);
}
