/* The CPU's inner loop: load a vec of each array, run the pipeline, store. */
#pragma once

#include "core/pipeline.h"
#include "cpu/kernels.h"

enum { PREFETCH_BYTES = 2048 };

#ifndef FO_MASKED_MOVES
FO_INLINE vec vec_load_bytes(const void *from, int bytes) {
    vec x = vec_splat(0);
    memcpy(&x, from, (size_t)bytes);
    return x;
}

FO_INLINE void vec_store_bytes(void *to, vec x, int bytes) { memcpy(to, &x, (size_t)bytes); }
#endif

/* Moves `size` bytes if all lanes are in use, else the share of `lanes`. */
FO_INLINE void read_lanes(void *value, const char *from, size_t size, int lanes) {
    if (lanes == FO_LANES) {
        memcpy(value, from, size);
    } else {
        const vec part = vec_load_bytes(from, (int)size / FO_LANES * lanes);
        memcpy(value, &part, size);
    }
}

FO_INLINE void write_lanes(char *to, const void *value, size_t size, int lanes) {
    if (lanes == FO_LANES) {
        memcpy(to, value, size);
    } else {
        vec part = vec_splat(0);
        memcpy(&part, value, size);
        vec_store_bytes(to, part, (int)size / FO_LANES * lanes);
    }
}

FO_INLINE vec load(const char *data, int format, int64_t offset, int lanes) {
#if !FO_DOUBLE
    if (format != FO_F32) {
        vec_halves stored;
        __builtin_prefetch(data + offset * 2 + PREFETCH_BYTES);
        read_lanes(&stored, data + offset * 2, sizeof stored, lanes);
        return decode_half(format, stored);
    }
#endif
    vec x;
    __builtin_prefetch(data + offset * (int64_t)sizeof(real) + PREFETCH_BYTES);
    read_lanes(&x, data + offset * (int64_t)sizeof(real), sizeof x, lanes);
    return x;
}

/* Where a loop stands in its span. */
typedef struct {
    int64_t offset;
#if !FO_DOUBLE
    vec_bits phase;
#endif
} cursor;

FO_INLINE cursor start_of(const fo_span *span) {
#if FO_DOUBLE
    return (cursor){0};
#else
    return (cursor){0, noise_phase(span->index)};
#endif
}

FO_INLINE void advance(cursor *at) {
    at->offset += FO_LANES;
#if !FO_DOUBLE
    at->phase += FO_LANES * FO_PHASE_STEP;
#endif
}

FO_INLINE void store(int rule, const coefficients *c, const fo_span *span, int array, int format,
                     cursor at, int lanes, vec x) {
#if !FO_DOUBLE
    if (format != FO_F32) {
        const vec_halves stored = encode_array(rule, c, array, format, x, at.phase);
        write_lanes(span->data[array] + at.offset * 2, &stored, sizeof stored, lanes);
        return;
    }
#endif
    write_lanes(span->data[array] + at.offset * (int64_t)sizeof(real), &x, sizeof x, lanes);
}

FO_INLINE void load_lanes(fo_pass pass, const coefficients *c, const uint8_t *formats,
                          const fo_span *span, int64_t offset, int lanes, vec *values) {
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++)
        values[array] = pass_reads(pass, c, array)
                            ? load(span->data[array], format_of(formats, array), offset, lanes)
                            : vec_splat(0);
}

FO_INLINE void run_lanes(fo_pass pass, const coefficients *c, const uint8_t *formats,
                         const fo_span *span, cursor at, int lanes, vec_sums *sums) {
    vec values[FO_ARRAYS];
    load_lanes(pass, c, formats, span, at.offset, lanes, values);
    run_pipeline(pass, c, format_of(formats, FO_PARAM), values, sums);
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++)
        if (pass_writes(pass, c, array))
            store(pass.rule, c, span, array, format_of(formats, array), at, lanes, values[array]);
}

/* A measuring pass takes a tile at most. */
FO_INLINE void run_span(fo_pass pass, const coefficients *shared, const fo_tensor *tensor,
                        const fo_span *where, fo_sums *total) {
    /* Local copies, which no store can alias, stay in registers. */
    const coefficients c = *shared;
    const fo_span span = *where;
    uint8_t formats[FO_ARRAYS];
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++) formats[array] = tensor->format[array];

    vec_sums sums = vec_sums_zero();
    cursor at = start_of(&span);
    for (; at.offset + FO_LANES <= span.count; advance(&at))
        run_lanes(pass, &c, formats, &span, at, FO_LANES, &sums);
    const int lanes = (int)(span.count & (FO_LANES - 1));
    if (lanes) {
        vec_sums tail = sums;
        run_lanes(pass, &c, formats, &span, at, lanes, &tail);
        if (pass.measuring) sums = vec_sums_select(vec_iota() < (real)lanes, tail, sums);
    }
    if (pass.measuring) sums_add(total, vec_sums_total(sums));
}

FO_INLINE fo_span span_of(const fo_tensor *tensor, int64_t begin, int64_t end) {
    fo_span span = {.index = begin, .count = end - begin};
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++)
        if (tensor->data[array] && !(tensor->strided & FO_BIT(array)))
            span.data[array] = (char *)tensor->data[array] +
                               begin * format_bytes(format_of(tensor->format, array));
    return span;
}

typedef struct {
    _Alignas(64) char of[FO_ARRAYS][FO_TILE * sizeof(real)];
} fo_tiles;

/* A span of a tile at most, in which tiles stand in for strided arrays. */
FO_INLINE fo_span gathered_span(const fo_plan *plan, fo_pass pass, const coefficients *c,
                                const fo_tensor *tensor, int64_t begin, int64_t end,
                                fo_tiles *tiles) {
    fo_span span = span_of(tensor, begin, end);
    for (int array = 0; tensor->strided >> array; array++) {
        if (!(tensor->strided & FO_BIT(array))) continue;
        span.data[array] = tiles->of[array];
        if (pass_reads(pass, c, array))
            fo_gather(plan, tensor, array, begin, span.count, tiles->of[array]);
    }
    return span;
}
