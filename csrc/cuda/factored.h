/* One CUDA thread's work in the tasks that factor a tensor. Threads share nothing: in
 * FO_SUM_SQUARES each sums a few columns of a band, or one row of a strip. */
#pragma once

#include "cuda/loads.h"

/* `count` places, `step` elements apart. */
typedef struct {
    int64_t first, step, count;
} series;

/* Sums the squares of the bundles that start at those places, lane by lane. Also gives the sum of
 * all of them, in the order of sum_elements. */
FO_INLINE real sum_bundles(const coefficients *c, const fo_tensor *tensor, series places,
                           real *sums) {
    enum { BATCH = FO_NO_ELEMENT_STAGES ? 8 / MOST_PACKETS : 2 };
    const fo_pass pass = {FO_RULE_norm, true};
    real total = 0;
    FO_NO_UNROLL
    for (int64_t done = 0; done < places.count; done += BATCH) {
        bundle stored[BATCH][FO_ARRAYS];
        FO_EACH (i, BATCH) {
            const int64_t index =
                places.first + (done + i < places.count ? done + i : done) * places.step;
            const place at = {index, index};
            load_bundles(pass, c, tensor, at, stored[i]);
        }
        FO_EACH (i, BATCH) {
            vec values[WIDTH][FO_ARRAYS], grads[WIDTH];
            unpack_bundles(pass, tensor, stored[i], values);
            stage_gradients(c, values, WIDTH, grads);
            FO_EACH (lane, WIDTH) {
                const real square = done + i < places.count ? grads[lane] * grads[lane] : 0;
                sums[lane] += square;
                total += square;
            }
        }
    }
    return total;
}

FO_INLINE real sum_elements(const fo_plan *plan, const coefficients *shared,
                            const fo_tensor *tensor, series places) {
    const fo_pass pass = {FO_RULE_norm, true};
    real sum = 0;
    place at = {0};
    for (int64_t i = 0; i < places.count; i++) {
        coefficients c = *shared;
        int64_t offsets[FO_ARRAYS];
        vec values[FO_ARRAYS], grad;
        locate(pass, &c, plan, tensor, places.first + i * places.step, &at);
        find_offsets(plan, tensor, at, offsets);
        load_elements(pass, &c, tensor, offsets, values);
        stage_gradients(&c, &values, 1, &grad);
        sum += grad * grad;
    }
    return sum;
}

FO_INLINE void sum_squares(const fo_plan *plan, const coefficients *c, int32_t which, int64_t chunk,
                           int thread) {
    const fo_pass pass = {FO_RULE_norm, true};
    const fo_tensor tensor = local_tensor(plan, which);
    const fo_matrices m = matrices_of(plan->axes, &tensor);
    const bool by_entry = covers_only_rows(&tensor, sparse_of(plan->sparse, &tensor));
    const bool bundled =
        (!tensor.sparse || by_entry) && m.columns % WIDTH == 0 && lies_in_packets(pass, &tensor);
    const int64_t width = bundled ? WIDTH : 1, across = m.columns / width;
    const int64_t column_items = has_columns(&tensor) ? m.count * m.bands * across : 0,
                  lines = m.count * m.rows;
    const item_range items =
        items_of_chunk(plan, which, chunk, column_items + lines * m.strips, FO_BLOCK_THREADS);
    for (int64_t item = items.begin + thread; item < items.end; item += FO_BLOCK_THREADS) {
        const bool of_columns = item < column_items;
        series places;
        real *results, sums[WIDTH] = {0};
        if (of_columns) {
            const int64_t column = item % across * width, band = item / across % m.bands,
                          matrix = item / across / m.bands, row = band * FO_BAND;
            const series down = {(matrix * m.rows + row) * m.columns + column, m.columns,
                                 band_end(row, m.rows) - row};
            places = down;
            results = column_scratch(&tensor) + (band * m.count + matrix) * m.columns + column;
        } else {
            const int64_t strip = (item - column_items) % m.strips,
                          line = (item - column_items) / m.strips, column = strip * FO_BAND;
            const series along = {line * m.columns + column, width,
                                  (band_end(column, m.columns) - column) / width};
            places = along;
            results = row_scratch(&tensor) + strip * lines + line;
        }
        /* The sums of an entry that repeats a row were never written. */
        if (by_entry && repeats_row(&plan->sparse[tensor.sparse - 1],
                                    places.first / plan->sparse[tensor.sparse - 1].width))
            continue;
        const real total = bundled ? sum_bundles(c, &tensor, places, sums)
                                   : sum_elements(plan, c, &tensor, places);
        if (bundled && of_columns) {
            FO_EACH (lane, WIDTH) results[lane] = sums[lane];
        } else {
            results[0] = total;
        }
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
        finish_lines(task, plan, &c, which, chunk - plan->chunk_starts[which], thread,
                     FO_BLOCK_THREADS);
}
