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

/* So many that the running sum does not hold up the loop. */
enum { SQUARED_TOGETHER = 4 };

FO_INLINE vec squares_at(const row_run *rows, const fo_span *span, int64_t offset, turn by) {
    const fo_pass pass = {FO_RULE_norm, true};
    vec values[SQUARED_TOGETHER][FO_ARRAYS], grads[SQUARED_TOGETHER];
    load_arrays(pass, rows->c, &rows->formats, span, offset, by, values);
    stage_gradients(rows->c, values, by.vecs, grads);
    vec sum = grads[0] * grads[0];
    FO_EACH (i, by.vecs - 1) sum += grads[i + 1] * grads[i + 1];
    return sum;
}

/* Of `count` gradients in a span, as the rule will see them. */
FO_INLINE real sum_of_squares(const row_run *rows, const fo_span *span, int64_t offset,
                              int64_t count) {
    enum { TOGETHER = SQUARED_TOGETHER * FO_LANES };
    const int64_t end = offset + count, ahead = span->prefetch_bytes;
    const int bytes = format_bytes(format_of(rows->formats.of, FO_PARAM));
    vec sum = vec_splat(0);
    for (; offset + TOGETHER <= end; offset += TOGETHER) {
        /* Memory is quickest when both streams flow. */
        for (int byte = 0; ahead && byte < TOGETHER * bytes; byte += 64)
            __builtin_prefetch(span->data[FO_PARAM] + offset * bytes + ahead + byte);
        sum += squares_at(rows, span, offset, (turn){SQUARED_TOGETHER, FO_LANES, ahead});
    }
    for (; offset + FO_LANES <= end; offset += FO_LANES)
        sum += squares_at(rows, span, offset, (turn){1, FO_LANES, ahead});
    if (offset < end) sum += squares_at(rows, span, offset, (turn){1, (int)(end - offset)});
    FO_UNROLL
    for (int distance = FO_LANES / 2; distance > 0; distance /= 2) sum += vec_swap(sum, distance);
    return vec_first(sum);
}

FO_INLINE real factor_of(const row_run *rows, int64_t row, double squares) {
    return advance_line(rows->run.pass.rule, rows->c, rows->run.tensor, FO_STORED_ROWS, row,
                        squares / (double)rows->columns, 0);
}

/* The same for a row in each lane, if their state is stored as `real`s. */
FO_INLINE vec factors_of(const row_run *rows, int64_t first_row, vec squares) {
    real *stored = (real *)rows->run.tensor->data[FO_STORED_ROWS] + first_row;
    fo_line lines = {.mean_square = squares / (real)rows->columns};
    memcpy(&lines.state, stored, sizeof(vec));
    const vec factors = rule_advance_line(rows->run.pass.rule, &rows->c->rule, &lines);
    memcpy(stored, &lines.state, sizeof(vec));
    return factors;
}

/* It may write a whole vec past the end. */
FO_INLINE void spread_factor(row_run *rows, int64_t offset, int64_t count, real factor) {
    const vec lanes = vec_splat(factor);
    for (const int64_t end = offset + count; offset < end; offset += FO_LANES)
        memcpy(rows->tiles.of[FO_ROW_FACTORS] + offset * sizeof(real), &lanes, sizeof lanes);
}

FO_INLINE void gather_rows(fo_span *span, row_run *rows, fo_pass pass, piece part) {
    gathered_span(span, rows->run.plan, pass, rows->c, rows->run.tensor, part, &rows->tiles);
    span->data[FO_ROW_FACTORS] = rows->tiles.of[FO_ROW_FACTORS];
    span->prefetch_bytes = rows->run.prefetch_bytes;
}

FO_INLINE void update_rows(row_run *rows, const fo_span *span) {
    rows->run.kernel(rows->c, rows->run.tensor, span, NULL);
    scatter_span(rows->run.plan, rows->run.pass, rows->c, rows->run.tensor, span);
}

/* Advances the rows of a span, from the one numbered `row`, and fills the tile of their factors. */
FO_INLINE void find_factors(row_run *rows, const fo_span *span, int64_t row) {
    const int64_t columns = rows->columns;
    const bool in_lanes = format_bytes(rows->run.tensor->format[FO_STORED_ROWS]) == sizeof(real);
    for (int64_t offset = 0; offset < span->count;) {
        const int count = in_lanes && offset + FO_LANES * columns <= span->count ? FO_LANES : 1;
        real each[FO_LANES];
        for (int i = 0; i < count; i++)
            each[i] = sum_of_squares(rows, span, offset + i * columns, columns);
        if (count == FO_LANES) {
            vec lanes;
            memcpy(&lanes, each, sizeof lanes);
            lanes = factors_of(rows, row, lanes);
            memcpy(each, &lanes, sizeof lanes);
        } else {
            each[0] = factor_of(rows, row, each[0]);
        }
        for (int i = 0; i < count; i++, row++, offset += columns)
            spread_factor(rows, offset, columns, each[i]);
    }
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
        squares += sum_of_squares(rows, &span, 0, span.count);
    }
    spread_factor(rows, 0, FO_TILE, factor_of(rows, row.begin / rows->columns, squares));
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
