/* One CUDA thread's work in the tasks that factor a tensor. Threads share nothing: in
 * FO_SUM_SQUARES each sums one column of a band, or one row of a strip. */
#pragma once

#include "core/factors.h"
#include "cuda/launch.h"

/* The sum over `count` elements along an axis (0 along a row, 1 down a column), from `index` on. */
FO_INLINE real sum_line(const fo_plan *plan, const coefficients *c, const fo_tensor *tensor,
                        int64_t index, int axis, int64_t count) {
    const fo_pass pass = {FO_RULE_norm, true};
    const fo_axis *along = &plan->axes[tensor->first_axis + axis];
    int64_t offsets[FO_ARRAYS];
    find_offsets(plan, tensor, index, offsets);
    const int64_t step = axis == 0 ? 1 : plan->axes[tensor->first_axis].size;
    real sum = 0;
    for (int64_t i = 0; i < count; i++) {
        vec values[FO_ARRAYS];
        load_elements(pass, c, plan, tensor, index + i * step, offsets, values);
        vec grad;
        stage_gradients(c, &values, 1, &grad);
        sum += grad * grad;
        FO_UNROLL
        for (int array = 0; array < FO_ARRAYS; array++) offsets[array] += along->stride[array];
    }
    return sum;
}

FO_INLINE void sum_squares(const fo_plan *plan, const coefficients *c, int32_t which, int64_t chunk,
                           int thread) {
    const fo_tensor *tensor = &plan->tensors[which];
    const fo_matrices m = matrices_of(plan->axes, tensor);
    const item_range columns = items_of_chunk(plan, which, chunk, m.count * m.bands * m.columns);
    for (int64_t item = columns.begin + thread; item < columns.end; item += FO_BLOCK_THREADS) {
        const int64_t column = item % m.columns, band = item / m.columns % m.bands,
                      matrix = item / m.columns / m.bands;
        const int64_t first = band * FO_BAND;
        column_scratch(tensor)[(band * m.count + matrix) * m.columns + column] =
            sum_line(plan, c, tensor, (matrix * m.rows + first) * m.columns + column, 1,
                     band_end(first, m.rows) - first);
    }
    const item_range rows = items_of_chunk(plan, which, chunk, m.count * m.rows * m.strips);
    for (int64_t item = rows.begin + thread; item < rows.end; item += FO_BLOCK_THREADS) {
        const int64_t strip = item % m.strips, line = item / m.strips, first = strip * FO_BAND;
        row_scratch(tensor)[strip * m.count * m.rows + line] = sum_line(
            plan, c, tensor, line * m.columns + first, 0, band_end(first, m.columns) - first);
    }
}

FO_INLINE void factor_thread(const fo_plan *plan, const fo_task *task, int64_t block, int thread) {
    const int64_t chunk = task->segment.first_chunk + block;
    const int32_t which = find_tensor(plan->chunk_starts, &task->segment, chunk);
    const coefficients c = *coefficients_of(plan, &task->segment, which);
    if (!needs_factors(&c, &plan->tensors[which])) return;
    if (task->kind == FO_SUM_SQUARES)
        sum_squares(plan, &c, which, chunk - plan->chunk_starts[which], thread);
    else
        finish_lines(task->kind, plan, &c, which, chunk - plan->chunk_starts[which], thread,
                     FO_BLOCK_THREADS);
}
