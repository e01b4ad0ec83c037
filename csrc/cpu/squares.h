/* Squares of gradients as the rule will see them, and their sums. */
#pragma once

#include "cpu/turns.h"

/* The gradients of a span. */
typedef struct {
    const coefficients *c;
    const array_formats *formats;
    const fo_span *span;
    bool prefetches_param; /* memory is quickest when both streams flow */
} gradients;

FO_INLINE void load_squares(gradients of, int64_t offset, turn by, vec *squares) {
    const fo_pass pass = {FO_RULE_norm, true};
    vec values[MOST_VECS][FO_ARRAYS];
    by.prefetch_bytes = of.span->prefetch_bytes;
    load_arrays(pass, of.c, of.formats, of.span, offset, by, values);
    stage_gradients(of.c, values, by.vecs, squares);
    FO_EACH (i, by.vecs) squares[i] *= squares[i];
    if (!of.prefetches_param || !by.prefetch_bytes) return;
    const int bytes = format_bytes(format_of(of.formats->of, FO_PARAM));
    for (int byte = 0; byte < by.vecs * FO_LANES * bytes; byte += 64)
        __builtin_prefetch(of.span->data[FO_PARAM] + offset * bytes + by.prefetch_bytes + byte);
}

FO_INLINE real sum_of_squares(gradients of, int64_t offset, int64_t end) {
    enum {
        TOGETHER = MOST_VECS * FO_LANES
    }; /* so that the running sum does not hold up the loop */
    vec sum = vec_splat(0), squares[MOST_VECS];
    for (; offset + TOGETHER <= end; offset += TOGETHER) {
        load_squares(of, offset, (turn){MOST_VECS, FO_LANES}, squares);
        FO_EACH (i, MOST_VECS - 1) squares[0] += squares[i + 1];
        sum += squares[0];
    }
    for (; offset < end; offset += FO_LANES) {
        if (offset + FO_LANES <= end) load_squares(of, offset, (turn){1, FO_LANES}, squares);
        else load_squares(of, offset, (turn){1, (int)(end - offset)}, squares);
        sum += squares[0];
    }
    FO_UNROLL
    for (int distance = FO_LANES / 2; distance > 0; distance /= 2) sum += vec_swap(sum, distance);
    return vec_first(sum);
}

/* A tile of them, and then a vec of zeros. */
typedef struct {
    _Alignas(64) real of[FO_TILE + 2 * FO_LANES];
} square_tile;

static void fill_squares(square_tile *tile, const coefficients *shared, const fo_tensor *tensor,
                         const fo_span *where) {
    const coefficients c = *shared;
    const array_formats formats = formats_of(tensor);
    const fo_span span = *where;
    const gradients of = {&c, &formats, &span};
    enum { TOGETHER = MOST_VECS * FO_LANES };
    int64_t offset = 0;
    vec squares[MOST_VECS];
    for (; offset + TOGETHER <= span.count; offset += TOGETHER) {
        load_squares(of, offset, (turn){MOST_VECS, FO_LANES}, squares);
        FO_EACH (i, MOST_VECS) store_vec(tile->of + offset + (int64_t)i * FO_LANES, squares[i]);
    }
    for (; offset < span.count; offset += FO_LANES) {
        if (offset + FO_LANES <= span.count) load_squares(of, offset, (turn){1, FO_LANES}, squares);
        else load_squares(of, offset, (turn){1, (int)(span.count - offset)}, squares);
        store_vec(tile->of + offset, squares[0]);
    }
    store_vec(tile->of + offset, vec_splat(0));
}

/* The sums of `count` rows that follow each other in a tile, one in each of the first lanes. Every
 * lane adds in the same order. */
FO_INLINE vec sums_of_rows(const real *squares, int64_t columns, int count) {
    const int64_t last = (columns - 1) / FO_LANES * FO_LANES;
    const vec_mask in_row = vec_iota() < (real)(columns - last);
    const real *rows[FO_LANES];
    vec sums[FO_LANES];
    FO_EACH (i, FO_LANES) {
        rows[i] = squares + (i < count ? i : 0) * columns;
        sums[i] = vec_select(in_row, vec_of_lanes(rows[i] + last), vec_splat(0));
    }
    for (int64_t column = 0; column < last; column += FO_LANES)
        FO_EACH (i, FO_LANES) sums[i] += vec_of_lanes(rows[i] + column);
    /* Each round folds pairs of vecs into one. */
    FO_UNROLL
    for (int distance = 1; distance < FO_LANES; distance *= 2) {
        const vec_mask second = (__builtin_convertvector(vec_iota(), vec_mask) & distance) != 0;
        FO_UNROLL
        for (int i = 0; i < FO_LANES; i += 2 * distance)
            sums[i] = vec_select(second, sums[i + distance], sums[i]) +
                      vec_swap(vec_select(second, sums[i], sums[i + distance]), distance);
    }
    return sums[0];
}
