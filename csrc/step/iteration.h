/* The Newton-Schulz iteration, and what its callers must agree with it on. */
#pragma once

#include "rules/list.h"
#include "step/step.h"

/* The matrices enter with this norm. It lifts their elements clear of fp16's subnormals, and its
 * square leaves room for the partial sums of a product. */
enum { FO_ITERATE_NORM = 16 };

static inline const muon_options *options_of(const fo_batch *batch) {
    return (const muon_options *)&batch->group->options.value[FO_COMMON_OPTIONS];
}

/* Until it has been scaled, a direction may not fit the range of fp16. */
static inline int fo_direction_format(const fo_batch *batch) {
    return batch->format == FO_F16 ? FO_BF16 : batch->format;
}

/* Rows that are orthogonalised by themselves: one part of every matrix, or all its equal parts. */
typedef struct {
    int64_t first_row, rows, repeats;
} fo_part;

int32_t fo_part_count(const fo_batch *batch);
fo_part fo_part_of(const fo_batch *batch, int32_t index);
/* How many such parts are iterated on at once. */
int64_t fo_parts_at_once(const fo_table *table, fo_part part);

/* The bytes of `squares` that one matrix needs. */
int64_t fo_square_bytes(const fo_batch *batch, int64_t rows, int64_t columns);
/* Products take turns to write the two places. This says whether they start from `result`. */
bool fo_starts_in_result(const fo_batch *batch, int64_t rows, int64_t columns);
/* Leaves `scale` times the orthogonalised matrices in `result`. */
void fo_iterate(const fo_work *step, const fo_table *table, int64_t count, fo_matrices_view result,
                fo_matrices_view other, double scale);
