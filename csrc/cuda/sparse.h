/* Sparse gradients on CUDA. FO_SUM_ENTRIES first leaves each row's sum at its first entry, and the
 * other tasks read only those. */
#pragma once

#include "core/elements.h"
#include "core/sparse.h"
#include "cuda/launch.h"

/* first_entry_from, for an entry that is at `from` or not far after it. */
FO_INLINE int64_t next_entry_from(const fo_sparse *sparse, int64_t row, int64_t from) {
    int64_t reach = 1;
    for (; from + reach <= sparse->count && sparse->rows[from + reach - 1] < row; reach *= 2)
        from += reach;
    const int64_t rest = sparse->count - from;
    return from + count_below(sparse->rows + from, reach - 1 < rest ? reach - 1 : rest, row);
}

/* Entries are added in the order given. A popular row has thousands, so they load in batches.
 * `format` is a constant. */
FO_INLINE void sum_column(int format, const fo_sparse *sparse, int64_t entry, int64_t end,
                          int64_t column, real *total) {
    enum { BATCH = FO_DOUBLE ? 16 : 32 };
    vec sum = 0;
    FO_NO_UNROLL
    for (; entry + BATCH <= end; entry += BATCH) {
        vec parts[BATCH];
        FO_EACH (i, BATCH)
            parts[i] = load_element(sparse->values, format,
                                    sparse->order[entry + i] * sparse->width + column);
        FO_EACH (i, BATCH) sum += parts[i];
    }
    for (; entry < end; entry++)
        sum += load_element(sparse->values, format, sparse->order[entry] * sparse->width + column);
    *total = sum;
}

/* FO_SUM_ENTRIES: a thread takes one column of one entry. */
FO_INLINE void entry_thread(const fo_plan *plan, const fo_task *task, int64_t block, int thread) {
    const fo_sparse sparse = plan->sparse[task->sparse];
    const int64_t item = block * FO_BLOCK_THREADS + thread, entry = item / sparse.width;
    if (entry >= sparse.count || repeats_row(&sparse, entry)) return;
    const int64_t end = next_entry_from(&sparse, sparse.rows[entry] + 1, entry + 1);
    WITH_CONSTANT_FORMAT(FO_DOUBLE ? FO_F64 : sparse.format, sum_column, &sparse, entry, end,
                         item - entry * sparse.width, (real *)sparse.sums + item);
}

/* Where a thread's elements are. */
typedef struct {
    int64_t index; /* in the tensor */
    int64_t grad;  /* in the gradient, unless that is strided */
    int64_t entry; /* of a sparse gradient: no later element has an earlier one */
    bool split;    /* the second half of a bundle lies SPLIT elements after the first */
} place;

/* Moves `at` to a position in the tensor's chunks, and drops from `c` what the row there does not
 * need. False if that leaves nothing to do. */
FO_INLINE bool locate(fo_pass pass, coefficients *c, const fo_plan *plan, const fo_tensor *tensor,
                      int64_t position, place *at) {
    at->index = at->grad = position;
    if (FO_NO_ELEMENT_STAGES || !tensor->sparse) return true;
    const fo_sparse *sparse = sparse_of(plan->sparse, tensor);
    const int64_t row = position / sparse->width;
    if (covers_only_rows(tensor, sparse)) { /* `row` counts entries */
        at->index += (sparse->rows[row] - row) * sparse->width;
        return !repeats_row(sparse, row);
    }
    at->entry = at->entry ? next_entry_from(sparse, row, at->entry) : first_entry_from(sparse, row);
    at->grad += (at->entry - row) * sparse->width;
    if (at->entry < sparse->count && sparse->rows[at->entry] == row) return true;
    c->reads &= ~FO_BIT(FO_GRAD);
    if (!pass.measuring) skip_untouched(c, sparse->zero_grad);
    return pass_runs(pass, c);
}
