/* Makes spans for the inner loop. Arrays that it cannot read as they lie pass through tiles on the
 * stack: strided ones, and sparse gradients. */
#pragma once

#include "core/factors.h"
#include "core/sparse.h"
#include "cpu/loop.h"

FO_INLINE unsigned tiled_arrays(const fo_tensor *tensor) {
    return tensor->strided | (tensor->sparse ? FO_BIT(FO_GRAD) : 0);
}

/* These fill a span in place: a copy of one would wait for each of its stores. */
FO_INLINE void direct_span(fo_span *span, const fo_plan *plan, const fo_tensor *tensor,
                           int64_t begin, int64_t end) {
    span->index = begin;
    span->count = end - begin;
    span->prefetch_bytes = PREFETCH_BYTES;
    const unsigned direct = tensor->arrays & ~tiled_arrays(tensor) & ~tensor->blocked;
    FO_EACH (array, FO_ARRAYS)
        span->data[array] = direct & FO_BIT(array)
                                ? (char *)tensor->data[array] +
                                      begin * format_bytes(format_of(tensor->format, array))
                                : NULL;
    FO_EACH (state, FO_MASTER_OR_INT8 ? FO_MAX_STATES : 0) span->scales.of_state[state] = NULL;
    for (unsigned rest = FO_MASTER_OR_INT8 ? tensor->blocked : 0; rest; rest &= rest - 1) {
        const int array = __builtin_ctz(rest);
        span->data[array] = (char *)tensor->data[array] + begin;
        span->scales.of_state[array - FO_STATE] =
            plan->scales[tensor->scales].of_state[array - FO_STATE] + begin / FO_INT8_BLOCK;
    }
}

typedef struct {
    _Alignas(64) char of[FO_ARRAYS][FO_TILE * sizeof(real) + sizeof(vec)];
} fo_tiles;

/* `sums` has room for a whole vec past its end, to which zeros are added. */
FO_INLINE void add_values(int format, const char *values, int64_t count, bool starts, real *sums) {
    int64_t i = 0;
#pragma GCC unroll 2
    for (; i + FO_LANES <= count; i += FO_LANES, values += (int64_t)FO_LANES * format_bytes(format))
        store_vec(sums + i, (starts ? vec_splat(0) : vec_of_lanes(sums + i)) +
                                load_lanes(format, values, FO_LANES));
    if (i < count)
        store_vec(sums + i, (starts ? vec_splat(0) : vec_of_lanes(sums + i)) +
                                load_lanes(format, values, (int)(count - i)));
}

enum { ENTRIES_AHEAD = 12, MOST_PREFETCHED_BYTES = 512 };

FO_INLINE void prefetch_row(const char *data, int64_t row, int64_t row_bytes) {
    for (int64_t byte = 0; byte < row_bytes && byte < MOST_PREFETCHED_BYTES; byte += 64)
        __builtin_prefetch(data + row * row_bytes + byte);
}

/* The dense gradient of some elements. `entry` is the first that can fall among them. */
static void sum_entries(const fo_sparse *shared, int64_t entry, int64_t begin, int64_t end,
                        real *tile) {
    const fo_sparse sparse = *shared; /* which no store can alias */
    const int64_t width = sparse.width, bytes = format_bytes(sparse.format);
    const char *values = sparse.values;
    /* An entry that covers the whole tile needs no zeros under it. */
    bool starts = entry < sparse.count && sparse.rows[entry] * width <= begin &&
                  (sparse.rows[entry] + 1) * width >= end;
    if (!starts) memset(tile, 0, (size_t)(end - begin) * sizeof(real) + sizeof(vec));
    for (; entry < sparse.count && sparse.rows[entry] * width < end; entry++, starts = false) {
        if (entry + ENTRIES_AHEAD < sparse.count)
            prefetch_row(values, sparse.order[entry + ENTRIES_AHEAD], width * bytes);
        const int64_t start = sparse.rows[entry] * width;
        const int64_t from = start > begin ? start : begin,
                      to = start + width < end ? start + width : end;
        const char *first = values + (sparse.order[entry] * width + from - start) * bytes;
        if (starts)
            WITH_CONSTANT_FORMAT(FO_DOUBLE ? FO_F64 : sparse.format, add_values, first, to - from,
                                 true, tile);
        else
            WITH_CONSTANT_FORMAT(FO_DOUBLE ? FO_F64 : sparse.format, add_values, first, to - from,
                                 false, tile + (from - begin));
    }
}

/* Part of a tensor, a tile at most. `entry` is as for sum_entries, or negative if not known. */
typedef struct {
    int64_t begin, end, entry;
} piece;

/* These two fill a tile, and may write up to a vec past `count`. The first element lies in
 * `column`.
 */
FO_INLINE void spread_rows(real *tile, int64_t count, const real *factors, int64_t columns,
                           int64_t column) {
    if (columns <= FO_LANES) {
        store_vec(tile, vec_splat(*factors++));
        for (int64_t i = columns - column; i < count; i += columns)
            store_vec(tile + i, vec_splat(*factors++));
        return;
    }
    for (int64_t begin = 0, end = columns - column; begin < count; begin = end, end += columns) {
        const vec factor = vec_splat(*factors++);
#pragma GCC unroll 4
        for (int64_t i = begin; i < (end < count ? end : count); i += FO_LANES)
            store_vec(tile + i, factor);
    }
}

/* `factors` are those of the first element's matrix, in which it lies in `row`. */
FO_INLINE void spread_columns(real *tile, int64_t count, const real *factors, int64_t columns,
                              int64_t column, int64_t rows, int64_t row) {
    for (const real *const end = tile + count; tile < end; tile += columns - column, column = 0) {
        const int64_t run = columns - column < end - tile ? columns - column : end - tile;
        store_vec(tile, vec_of_lanes(factors + column));
        for (int64_t i = FO_LANES; i < run; i += FO_LANES)
            store_vec(tile + i, vec_of_lanes(factors + column + i));
        if (++row == rows) {
            row = 0;
            factors += columns;
        }
    }
}

/* The factor of each element's row or column. */
static char *spread_factors(const fo_plan *plan, const fo_tensor *tensor, int array, piece part,
                            char *tile) {
    const int64_t columns = plan->axes[tensor->first_axis].size,
                  rows = plan->axes[tensor->first_axis + 1].size, count = part.end - part.begin;
    const int64_t line = part.begin / columns, column = part.begin - line * columns;
    if (array == FO_ROW_FACTORS) {
        spread_rows((real *)tile, count, row_scratch(tensor) + line, columns, column);
        return tile;
    }
    real *factors = column_scratch(tensor) + line / rows * columns;
    if (column + count <= columns) return (char *)(factors + column);
    spread_columns((real *)tile, count, factors, columns, column, rows, line % rows);
    return tile;
}

FO_INLINE void gathered_span(fo_span *span, const fo_plan *plan, fo_pass pass,
                             const coefficients *c, const fo_tensor *tensor, piece part,
                             fo_tiles *tiles) {
    direct_span(span, plan, tensor, part.begin, part.end);
    for (unsigned rest = tiled_arrays(tensor); rest; rest &= rest - 1) {
        const int array = __builtin_ctz(rest);
        char *tile = span->data[array] = tiles->of[array];
        if (!pass_reads(pass, c, array)) continue;
        if (array == FO_GRAD && tensor->sparse) {
            const fo_sparse *sparse = sparse_of(plan->sparse, tensor);
            const int64_t entry =
                part.entry < 0 ? first_entry_from(sparse, part.begin / sparse->width) : part.entry;
            sum_entries(sparse, entry, part.begin, part.end, (real *)tile);
        } else if (factor_arrays(tensor) & FO_BIT(array)) {
            span->data[array] = spread_factors(plan, tensor, array, part, tile);
        } else {
            fo_gather(plan, tensor, array, part.begin, span->count, tile);
        }
    }
}

FO_INLINE void scatter_span(const fo_plan *plan, fo_pass pass, const coefficients *c,
                            const fo_tensor *tensor, const fo_span *span) {
    for (unsigned rest = tensor->strided; rest; rest &= rest - 1) {
        const int array = __builtin_ctz(rest);
        if (pass_writes(pass, c, array))
            fo_scatter(plan, tensor, array, span->index, span->count, span->data[array]);
    }
}
