/* A rule in which each row has a state, and depends on no other, takes a single pass on a CPU: a
 * row's squares are summed while it is in the cache. A row belongs to the chunk in which it starts.
 */
#pragma once

#include "core/factors.h"
#include "cpu/chunks.h"

typedef struct {
    chunk_run run; /* of a tensor without its factors, which are handed over in a tile */
    const coefficients *c;
    array_formats formats;
    int64_t columns;
    fo_tiles tiles;
} row_run;

FO_INLINE gradients gradients_of(const row_run *rows, const fo_span *span) {
    return (gradients){rows->c, &rows->formats, span, .prefetches_param = true};
}

/* Advances some rows, and stores a whole vec of factors. */
FO_INLINE void advance_rows(const row_run *rows, line_run which, vec mean_squares, real *factors) {
    fo_line lines = {.mean_square = mean_squares};
    store_vec(factors,
              advance_lines(rows->run.pass.rule, rows->c, rows->run.tensor, which, &lines));
}

FO_INLINE real *factor_tile(row_run *rows) { return (real *)rows->tiles.of[FO_ROW_FACTORS]; }

FO_INLINE void gather_rows(fo_span *span, row_run *rows, fo_pass pass, piece part) {
    gathered_span(span, rows->run.plan, pass, rows->c, rows->run.tensor, part, &rows->tiles);
    span->data[FO_ROW_FACTORS] = rows->tiles.of[FO_ROW_FACTORS];
    span->prefetch_bytes = rows->run.prefetch_bytes;
}

FO_INLINE void update_rows(row_run *rows, const fo_span *span) {
    rows->run.kernel(rows->c, rows->run.tensor, span, NULL);
    scatter_span(rows->run.plan, rows->run.pass, rows->c, rows->run.tensor, span);
}

/* Below this, summing each row by itself takes longer than its elements do. */
enum { SHORT_ROW = 8 * FO_LANES };

/* Advances the rows of a span, from the one numbered `row`, and fills the tile of their factors. */
FO_INLINE void find_factors(row_run *rows, const fo_span *span, int64_t row) {
    const int64_t columns = rows->columns, all = span->count / columns;
    square_tile squares;
    real factors[FO_TILE + FO_LANES];
    if (columns < SHORT_ROW) fill_squares(&squares, rows->c, rows->run.tensor, span);
    for (int64_t first = 0; first < all; first += FO_LANES) {
        const int count = all - first < FO_LANES ? (int)(all - first) : FO_LANES;
        vec sums = vec_splat(0);
        if (columns < SHORT_ROW) sums = sums_of_rows(squares.of + first * columns, columns, count);
        for (int i = 0; columns >= SHORT_ROW && i < count; i++) {
            const int64_t offset = (first + i) * columns;
            const real sum = sum_of_squares(gradients_of(rows, span), offset, offset + columns);
            sums = vec_select(vec_iota() == (real)i, vec_splat(sum), sums);
        }
        advance_rows(rows, (line_run){row + first, count}, sums / (real)columns, factors + first);
    }
    spread_rows(factor_tile(rows), span->count, factors, columns, 0);
}

FO_INLINE piece first_part(piece whole, int64_t count) {
    if (whole.end - whole.begin > count) whole.end = whole.begin + count;
    return whole;
}

static void run_long_row(row_run *rows, piece row) {
    double squares = 0;
    for (piece rest = row; rest.begin < rest.end; rest.begin += FO_TILE) {
        const fo_pass pass = {FO_RULE_norm, true};
        fo_span span;
        gather_rows(&span, rows, pass, first_part(rest, FO_TILE));
        squares += sum_of_squares(gradients_of(rows, &span), 0, span.count);
    }
    real factor[FO_LANES];
    advance_rows(rows, (line_run){row.begin / rows->columns, 1},
                 vec_splat((real)(squares / (double)rows->columns)), factor);
    spread_rows(factor_tile(rows), FO_TILE, factor, FO_TILE, 0);
    for (piece rest = row; rest.begin < rest.end; rest.begin += FO_TILE) {
        fo_span span;
        gather_rows(&span, rows, rows->run.pass, first_part(rest, FO_TILE));
        update_rows(rows, &span);
    }
}

/* `whole` is whole rows, from the one numbered `row`. As many as fit share a tile. */
static void run_rows(row_run *rows, int64_t row, piece whole) {
    const int64_t columns = rows->columns;
    for (; columns > FO_TILE && whole.begin < whole.end; whole.begin += columns)
        run_long_row(rows, first_part(whole, columns));
    while (whole.begin < whole.end) {
        const bool fits = whole.end - whole.begin <= FO_TILE;
        const piece part = fits ? whole : first_part(whole, FO_TILE - FO_TILE % columns);
        fo_span span;
        gather_rows(&span, rows, rows->run.pass, part);
        find_factors(rows, &span, row);
        update_rows(rows, &span);
        row += fits ? 0 : span.count / columns;
        whole.begin = part.end;
    }
}

static void run_touched_entries(row_run *rows, const fo_sparse *sparse, int64_t begin,
                                int64_t end) {
    const fo_tensor *tensor = rows->run.tensor;
    const int64_t width = sparse->width, each = width / rows->columns;
    rows->run.prefetch_bytes = width > FO_TILE ? PREFETCH_BYTES : 0;
    for (int64_t entry = (begin + width - 1) / width; entry * width < end; entry++) {
        if (prefetch_entry(&rows->run, sparse, entry + ENTRIES_AHEAD))
            prefetch_row(tensor->data[FO_STORED_ROWS], sparse->rows[entry + ENTRIES_AHEAD],
                         each * format_bytes(tensor->format[FO_STORED_ROWS]));
        const int64_t row = sparse->rows[entry];
        if (!repeats_row(sparse, entry))
            run_rows(rows, row * each, (piece){row * width, (row + 1) * width, entry});
    }
}

static void run_row_chunk(chunk_run run, const coefficients *shared, int64_t begin, int64_t end) {
    fo_tensor tensor = *run.tensor;
    tensor.arrays &= ~FO_BIT(FO_ROW_FACTORS);
    tensor.strided &= ~FO_BIT(FO_ROW_FACTORS);
    const coefficients c = *shared;
    row_run rows; /* an initialiser would clear the tiles */
    rows.run = run;
    rows.run.tensor = &tensor;
    rows.c = &c;
    rows.formats = formats_of(&tensor);
    const int64_t columns = rows.columns = run.plan->axes[tensor.first_axis].size;
    const fo_sparse *sparse = sparse_of(run.plan->sparse, &tensor);
    const int64_t first = (begin + columns - 1) / columns, last = (end + columns - 1) / columns;
    if (covers_only_rows(&tensor, sparse)) run_touched_entries(&rows, sparse, begin, end);
    else run_rows(&rows, first, (piece){first * columns, last * columns, -1});
}
