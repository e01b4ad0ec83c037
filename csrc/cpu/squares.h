/* FO_SUM_SQUARES on a CPU: one walk over a band gives the sums of its rows and of its columns. */
#pragma once

#include "core/factors.h"
#include "cpu/spans.h"

/* The squares of a tile of gradients, as the rule will see them. */
static void square_tile(const fo_plan *plan, const coefficients *c, const fo_tensor *tensor,
                        int64_t begin, int64_t end, real *squares) {
    const fo_pass pass = {FO_RULE_norm, true};
    const coefficients local = *c;
    const array_formats formats = formats_of(tensor);
    fo_tiles tiles;
    fo_span span;
    gathered_span(&span, plan, pass, c, tensor, (piece){begin, end, -1}, &tiles);
    for (int64_t offset = 0; offset < span.count; offset += FO_LANES) {
        vec values[1][FO_ARRAYS];
        if (offset + FO_LANES <= span.count)
            load_arrays(pass, &local, &formats, &span, offset, (turn){1, FO_LANES, PREFETCH_BYTES},
                       values);
        else
            load_arrays(pass, &local, &formats, &span, offset,
                       (turn){1, (int)(span.count - offset)}, values);
        vec square;
        stage_gradients(&local, values, 1, &square);
        square *= square;
        memcpy(squares + offset, &square, sizeof square);
    }
}

// NOLINTBEGIN(clang-analyzer-*): it cannot follow that square_tile has filled `squares`
/* Adds `count` squares to as many columns, and gives their sum. */
FO_INLINE real add_run(real *columns, const real *squares, int64_t count) {
    vec_sums sums = vec_sums_zero();
    int64_t i = 0;
    for (; i + FO_LANES <= count; i += FO_LANES) {
        vec square, column;
        memcpy(&square, squares + i, sizeof square);
        memcpy(&column, columns + i, sizeof column);
        column += square;
        memcpy(columns + i, &column, sizeof column);
        sums.first += square;
    }
    real sum = i ? (real)vec_sums_total(sums).first : 0;
    for (; i < count; i++) {
        columns[i] += squares[i];
        sum += squares[i];
    }
    return sum;
}

// NOLINTEND(clang-analyzer-*)

static void sum_band(const fo_plan *plan, const coefficients *c, const fo_tensor *tensor,
                     const fo_matrices *m, int64_t item) {
    const int64_t matrix = item / m->bands, band = item % m->bands, first = band * FO_BAND;
    const int64_t end = (matrix * m->rows + band_end(first, m->rows)) * m->columns;
    real unused[FO_BAND] = {0}, *columns = NULL;
    if (has_columns(tensor)) {
        columns = column_scratch(tensor) + (band * m->count + matrix) * m->columns;
        memset(columns, 0, (size_t)m->columns * sizeof(real));
    }

    _Alignas(64) real squares[FO_TILE];
    int64_t line = matrix * m->rows + first, column = 0;
    for (int64_t begin = line * m->columns; begin < end; begin += FO_TILE) {
        const int64_t count = end - begin < FO_TILE ? end - begin : FO_TILE;
        square_tile(plan, c, tensor, begin, begin + count, squares);
        for (int64_t done = 0; done < count;) {
            const int64_t strip = column / FO_BAND,
                          rest = band_end(strip * FO_BAND, m->columns) - column;
            const int64_t run = rest < count - done ? rest : count - done;
            real *sum = row_scratch(tensor) + strip * m->count * m->rows + line;
            *sum = (column % FO_BAND ? *sum : 0) +
                   add_run(columns ? columns + column : unused, squares + done, run);
            done += run;
            column += run;
            if (column == m->columns) {
                column = 0;
                line++;
            }
        }
    }
}

static void sum_squares(const fo_plan *plan, const coefficients *c, int32_t which, int64_t chunk) {
    const fo_tensor *tensor = &plan->tensors[which];
    const fo_matrices m = matrices_of(plan->axes, tensor);
    const item_range items = items_of_chunk(plan, which, chunk, m.count * m.bands, 1);
    for (int64_t item = items.begin; item < items.end; item++) sum_band(plan, c, tensor, &m, item);
}
