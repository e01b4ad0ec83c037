/* FO_SUM_SQUARES on a CPU: one walk over a band gives the sums of its rows and of its columns. */
#pragma once

#include "core/factors.h"
#include "cpu/spans.h"

typedef struct {
    const fo_plan *plan;
    const coefficients *c;
    const fo_tensor *tensor;
    fo_matrices m;
    square_tile squares;
} band_walk;

static void square_elements(band_walk *walk, int64_t begin, int64_t end) {
    fo_tiles tiles;
    fo_span span;
    gathered_span(&span, walk->plan, (fo_pass){FO_RULE_norm, true}, walk->c, walk->tensor,
                  (piece){begin, end, -1}, &tiles);
    fill_squares(&walk->squares, walk->c, walk->tensor, &span);
}

FO_INLINE real *column_sums(const band_walk *walk, int64_t matrix, int64_t band) {
    return column_scratch(walk->tensor) + (band * walk->m.count + matrix) * walk->m.columns;
}

// NOLINTBEGIN(clang-analyzer-*): it cannot follow that the squares have been filled
/* A tile holds one row's strips, or as many of them as fit. */
static void sum_wide_band(band_walk *walk, int64_t matrix, int64_t band) {
    const fo_matrices m = walk->m;
    real *columns = has_columns(walk->tensor) ? column_sums(walk, matrix, band) : NULL;
    if (columns) memset(columns, 0, (size_t)m.columns * sizeof(real));
    for (int64_t row = band * FO_BAND; row < band_end(band * FO_BAND, m.rows); row++) {
        const int64_t line = matrix * m.rows + row;
        for (int64_t first = 0; first < m.columns; first += FO_TILE) {
            const int64_t count = m.columns - first < FO_TILE ? m.columns - first : FO_TILE;
            square_elements(walk, line * m.columns + first, line * m.columns + first + count);
            const real *squares = walk->squares.of;
            for (int64_t i = 0; i < count;) {
                real *total =
                    row_scratch(walk->tensor) + (first + i) / FO_BAND * m.count * m.rows + line;
                const int64_t end = band_end(i, count);
                vec_sums sums = vec_sums_zero();
#pragma GCC unroll 4
                for (; i + FO_LANES <= end; i += FO_LANES) {
                    const vec square = vec_of_lanes(squares + i);
                    if (columns)
                        store_vec(columns + first + i, vec_of_lanes(columns + first + i) + square);
                    sums.first += square;
                }
                if (i < end) sums.first += vec_of_lanes(squares + i);
                for (; i < end; i++)
                    if (columns) columns[first + i] += squares[i];
                *total = (real)vec_sums_total(sums).first;
            }
        }
    }
}

/* For rows of a single strip. A tile holds whole rows, from any number of bands and matrices. */
static void sum_narrow_bands(band_walk *walk, item_range items) {
    const fo_matrices m = walk->m;
    int64_t matrix = items.begin / m.bands, row = items.begin % m.bands * FO_BAND;
    const int64_t end = items.end / m.bands * m.rows + items.end % m.bands * FO_BAND;
    const int64_t most = FO_TILE / m.columns;
    _Alignas(64) real open_band[FO_BAND];
    for (int64_t line = matrix * m.rows + row; line < end; line += most) {
        const int64_t lines = end - line < most ? end - line : most;
        square_elements(walk, line * m.columns, (line + lines) * m.columns);
        const real *squares = walk->squares.of;
        for (int64_t i = 0; i < lines; i += FO_LANES) {
            const int count = lines - i < FO_LANES ? (int)(lines - i) : FO_LANES;
            store_reals(row_scratch(walk->tensor) + line + i, count,
                        sums_of_rows(squares + i * m.columns, m.columns, count));
        }
        for (int64_t left = has_columns(walk->tensor) ? lines : 0; left > 0;) {
            const int64_t band = row / FO_BAND, rest = band_end(band * FO_BAND, m.rows) - row;
            const int64_t rows = rest < left ? rest : left;
            for (int64_t column = 0; column < m.columns; column += FO_LANES) {
                vec sum = row % FO_BAND ? vec_of_lanes(open_band + column) : vec_splat(0);
                for (int64_t i = 0; i < rows; i++)
                    sum += vec_of_lanes(squares + i * m.columns + column);
                store_vec(open_band + column, sum);
            }
            real *columns = column_sums(walk, matrix, band);
            for (int64_t i = 0; rows == rest && i < m.columns; i++) columns[i] = open_band[i];
            squares += rows * m.columns;
            left -= rows;
            row = row + rows < m.rows ? row + rows : 0;
            matrix += row == 0;
        }
    }
}
// NOLINTEND(clang-analyzer-*)

/* An item is one band of one matrix. */
static void sum_squares(const fo_plan *plan, const coefficients *c, int32_t which, int64_t chunk) {
    band_walk walk; /* an initialiser would clear the tile */
    walk.plan = plan;
    walk.c = c;
    walk.tensor = &plan->tensors[which];
    const fo_matrices m = walk.m = matrices_of(plan->axes, walk.tensor);
    const item_range items = items_of_chunk(plan, which, chunk, m.count * m.bands, 1);
    if (items.begin < items.end && m.strips == 1) sum_narrow_bands(&walk, items);
    for (int64_t item = items.begin; item < items.end && m.strips > 1; item++)
        sum_wide_band(&walk, item / m.bands, item % m.bands);
}
