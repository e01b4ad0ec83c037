/* Row-sparse gradients: finding a row's entries, and what a call does to a row that has none. */
#pragma once

#include "core/pipeline.h"

FO_INLINE int64_t count_below(const int64_t *ascending, int64_t count, int64_t limit) {
    int64_t low = 0;
    for (; count > 0; count /= 2)
        if (ascending[low + count / 2] < limit) {
            low += count / 2 + 1;
            count--;
        }
    return low;
}

/* The first entry whose row is at least `row`. */
FO_INLINE int64_t first_entry_from(const fo_sparse *sparse, int64_t row) {
    return count_below(sparse->rows, sparse->count, row);
}

/* Of the entries for one row, the first does the work. */
FO_INLINE bool repeats_row(const fo_sparse *sparse, int64_t entry) {
    return entry > 0 && sparse->rows[entry - 1] == sparse->rows[entry];
}

/* Drops from `c` the work that would change nothing in a row without a gradient. */
FO_INLINE void skip_untouched(coefficients *c, int zero_grad) {
    const unsigned weight = FO_BIT(FO_PARAM) | FO_BIT(FO_MASTER);
    if (c->actions & FO_KEEP_SUM) c->writes &= ~FO_BIT(FO_ACCUMULATOR);
    if (c->reads & FO_BIT(FO_ACCUMULATOR)) return; /* an earlier call may have touched it */
    if (zero_grad != FO_ZERO_MATTERS && !(c->actions & FO_OVERWRITE)) c->writes &= ~weight;
    if (zero_grad == FO_ZERO_KEEPS_ALL) {
        c->actions &= ~FO_APPLY_RULE;
        c->reads &= ~FO_STATE_BITS;
        c->writes &= ~FO_STATE_BITS;
    }
}
