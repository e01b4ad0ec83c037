/* Runs a kernel over a chunk: through tiles if an array needs them, and over just the rows of a
 * sparse gradient that need it. */
#pragma once

#include "cpu/spans.h"

typedef void span_kernel(const coefficients *c, const fo_tensor *tensor, const fo_span *span,
                         fo_sums *total);

typedef struct {
    const fo_plan *plan;
    fo_pass pass;
    span_kernel *kernel;
    const fo_tensor *tensor;
    int64_t prefetch_bytes;
    fo_sums total;
} chunk_run;

static void run_tiles(chunk_run *run, const coefficients *c, piece whole) {
    fo_tiles tiles;
    /* A piece that stays in one row needs no copy of its columns' factors. */
    const int64_t columns =
        factor_arrays(run->tensor) ? run->plan->axes[run->tensor->first_axis].size : 0;
    for (piece part = whole; part.begin < whole.end; part.begin = part.end) {
        const int64_t in_row = columns >= FO_TILE / 2 ? columns - part.begin % columns : FO_TILE;
        part.end = part.begin + (in_row < FO_TILE ? in_row : FO_TILE);
        if (part.end > whole.end) part.end = whole.end;
        fo_span span;
        gathered_span(&span, run->plan, run->pass, c, run->tensor, part, &tiles);
        span.prefetch_bytes = run->prefetch_bytes;
        run->kernel(c, run->tensor, &span, &run->total);
        scatter_span(run->plan, run->pass, c, run->tensor, &span);
    }
}

/* Starts to fetch an entry's row of each array. False if there is no new row to fetch. */
FO_INLINE bool prefetch_entry(const chunk_run *run, const fo_sparse *sparse, int64_t entry) {
    if (entry >= sparse->count || repeats_row(sparse, entry)) return false;
    const fo_tensor *tensor = run->tensor;
    for (unsigned rest = run->pass.measuring ? 0 : tensor->arrays & ~tiled_arrays(tensor); rest;
         rest &= rest - 1) {
        const int array = __builtin_ctz(rest);
        prefetch_row(tensor->data[array], sparse->rows[entry],
                     sparse->width * format_bytes(tensor->format[array]));
    }
    return true;
}

/* The chunk is a range of the gradient's values, in their sorted order. */
static void run_touched_rows(chunk_run *run, const coefficients *c, const fo_sparse *sparse,
                             int64_t begin, int64_t end) {
    const int64_t width = sparse->width;
    run->prefetch_bytes =
        width > FO_TILE ? PREFETCH_BYTES : 0; /* what follows a row is not wanted */
    for (int64_t entry = begin / width; entry * width < end; entry++) {
        prefetch_entry(run, sparse, entry + ENTRIES_AHEAD);
        if (repeats_row(sparse, entry)) continue;
        const int64_t start = entry * width, shift = sparse->rows[entry] * width - start;
        run_tiles(run, c,
                  (piece){shift + (start > begin ? start : begin),
                          shift + (start + width < end ? start + width : end), entry});
    }
}

/* The chunk is a range of the parameter, in which rows without a gradient may take less work. */
static void run_all_rows(chunk_run *run, const coefficients *c, const fo_sparse *sparse,
                         int64_t begin, int64_t end) {
    coefficients untouched = *c;
    skip_untouched(&untouched, sparse->zero_grad);
    const bool marks = marks_rows(run->pass.rule, c);
    if (marks) untouched.reads &= ~FO_BIT(FO_GRAD);
    if (run->pass.measuring || (untouched.writes == c->writes && !marks)) {
        run_tiles(run, c, (piece){begin, end, -1});
        return;
    }
    for (int64_t entry = first_entry_from(sparse, begin / sparse->width); begin < end;) {
        const int64_t start = entry < sparse->count ? sparse->rows[entry] * sparse->width : end;
        const bool touched = start <= begin;
        const int64_t limit = touched ? start + sparse->width : start,
                      stop = limit < end ? limit : end;
        if (touched || pass_runs(run->pass, &untouched))
            run_tiles(run, touched ? c : &untouched, (piece){begin, stop, entry});
        begin = stop;
        if (touched) entry++;
        while (entry < sparse->count && repeats_row(sparse, entry)) entry++;
    }
}

FO_INLINE fo_sums run_kernel(chunk_run run, const coefficients *c, int64_t begin, int64_t end) {
    if (!tiled_arrays(run.tensor)) {
        fo_span span;
        fo_sums total = sums_zero();
        direct_span(&span, run.plan, run.tensor, begin, end);
        run.kernel(c, run.tensor, &span, &total);
        return total;
    }
    const fo_sparse *sparse = sparse_of(run.plan->sparse, run.tensor);
    if (!sparse) run_tiles(&run, c, (piece){begin, end, -1});
    else if (covers_only_rows(run.tensor, sparse)) run_touched_rows(&run, c, sparse, begin, end);
    else run_all_rows(&run, c, sparse, begin, end);
    return run.total;
}
