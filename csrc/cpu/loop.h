/* The CPU's inner loop: load a vec of each array, run the pipeline, store. */
#pragma once

#include "cpu/int8.h"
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
    if (__builtin_constant_p(lanes) && lanes == FO_LANES) {
        memcpy(value, from, size);
    } else {
        const vec part = vec_load_bytes(from, (int)size / FO_LANES * lanes);
        memcpy(value, &part, size);
    }
}

FO_INLINE void write_lanes(char *to, const void *value, size_t size, int lanes) {
    if (__builtin_constant_p(lanes) && lanes == FO_LANES) {
        memcpy(to, value, size);
    } else {
        vec part = vec_splat(0);
        memcpy(&part, value, size);
        vec_store_bytes(to, part, (int)size / FO_LANES * lanes);
    }
}

/* With 16-bit arrays, the branches for formats and options cost more than memory does. So each of
 * them serves several vecs. */
enum { BUNDLE = FO_THIS_LAYOUT == FO_LAYOUT_f32 || FO_DOUBLE ? 1 : 4 };

/* What one turn of a loop handles: whole vecs, or the first lanes of one. */
typedef struct {
    int vecs, lanes;
    int64_t prefetch_bytes;
} stride;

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

FO_INLINE cursor advanced(cursor at, int elements) {
    at.offset += elements;
#if !FO_DOUBLE
    at.phase += (unsigned)elements * FO_PHASE_STEP;
#endif
    return at;
}

/* In these two `format` is a constant. */
FO_INLINE void load_as(int format, const char *data, int64_t offset, stride by,
                       vec (*values)[FO_ARRAYS], int array) {
    const int bytes = format_bytes(format) * FO_LANES;
    const char *from = data + offset * format_bytes(format);
    FO_UNROLL
    for (int i = 0; i < by.vecs; i++, from += bytes) {
        if (i * bytes % 64 == 0 && by.prefetch_bytes) __builtin_prefetch(from + by.prefetch_bytes);
#if !FO_DOUBLE
        if (format != FO_F32) {
            vec_halves stored;
            read_lanes(&stored, from, sizeof stored, by.lanes);
            values[i][array] = decode_half(format, stored);
            continue;
        }
#endif
        read_lanes(&values[i][array], from, sizeof(vec), by.lanes);
    }
}

FO_INLINE void store_as(int format, int rule, const coefficients *c, char *data, cursor at,
                        stride by, vec (*values)[FO_ARRAYS], int array) {
    FO_UNROLL
    for (int i = 0; i < by.vecs; i++, at = advanced(at, FO_LANES)) {
        char *to = data + at.offset * format_bytes(format);
#if !FO_DOUBLE
        if (format != FO_F32) {
            const vec_halves stored =
                encode_array(rule, c, array, format, values[i][array], at.phase);
            write_lanes(to, &stored, sizeof stored, by.lanes);
            continue;
        }
#endif
        write_lanes(to, &values[i][array], sizeof(vec), by.lanes);
    }
}

#if !FO_DOUBLE
// NOLINTBEGIN(clang-analyzer-security.ArrayBound): it cannot see that only states are blocked
/* A turn that is no whole bundle takes one block. */
FO_INLINE int8_blocks blocks_at(const fo_span *span, int array, int64_t offset, stride by) {
    return (int8_blocks){span->data[array] + offset,
                         span->scales.of_state[array - FO_STATE] + (uint64_t)offset / FO_INT8_BLOCK,
                         by.vecs == BUNDLE ? FO_WORDS : FO_INT8_BLOCK};
}
// NOLINTEND(clang-analyzer-security.ArrayBound)

FO_INLINE void load_int8(int rule, const fo_span *span, int64_t offset, stride by,
                         vec (*values)[FO_ARRAYS], int array) {
    __builtin_prefetch(span->data[array] + offset + by.prefetch_bytes);
    FO_UNROLL
    for (int i = 0; i < by.vecs; i += 2, offset += FO_WORDS) {
        const words both =
            load_blocks(rule_divides(rule, array), blocks_at(span, array, offset, by));
        values[i][array] = words_to_vec(both, 0);
        if (by.vecs > 1) values[i + 1][array] = words_to_vec(both, 1);
    }
}

FO_INLINE void store_int8(int rule, const coefficients *c, const fo_span *span, cursor at,
                          stride by, vec (*values)[FO_ARRAYS], int array) {
    FO_UNROLL
    for (int i = 0; i < by.vecs; i += 2, at = advanced(at, FO_WORDS)) {
        const vec second = values[by.vecs > 1 ? i + 1 : i][array];
        store_blocks(rule_divides(rule, array), c, blocks_at(span, array, at.offset, by),
                     words_pair(round_for_int8(values[i][array], c->seed, at.phase),
                                round_for_int8(second, c->seed, advanced(at, FO_LANES).phase)));
    }
}
#endif

/* How a tensor's arrays are stored. */
typedef struct {
    uint8_t of[FO_ARRAYS];
    unsigned blocked;
} array_formats;

FO_INLINE array_formats formats_of(const fo_tensor *tensor) {
    array_formats formats = {.blocked = FO_MASTER_OR_INT8 ? tensor->blocked : 0};
    FO_EACH (array, FO_ARRAYS) formats.of[array] = tensor->format[array];
    return formats;
}

/* Without the hint, int8's constants take registers from the other formats, and cost those 12%. */
FO_INLINE bool is_int8(fo_pass pass, const array_formats *formats, int array) {
    return __builtin_expect(is_blocked(pass, formats->blocked, array), 0);
}

FO_INLINE void load_lanes(fo_pass pass, const coefficients *c, const array_formats *formats,
                          const fo_span *span, int64_t offset, stride by,
                          vec (*values)[FO_ARRAYS]) {
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++) {
        FO_UNROLL
        for (int i = 0; i < by.vecs; i++) values[i][array] = vec_splat(0);
        if (!pass_reads(pass, c, array)) continue;
#if FO_MASTER_OR_INT8
        if (is_int8(pass, formats, array)) {
            load_int8(pass.rule, span, offset, by, values, array);
            continue;
        }
#endif
        WITH_CONSTANT_FORMAT(format_of(formats->of, array), load_as, span->data[array], offset, by,
                             values, array);
    }
}

FO_INLINE void run_lanes(fo_pass pass, const coefficients *c, const array_formats *formats,
                         const fo_span *span, cursor at, stride by, vec_sums *sums) {
    vec values[BUNDLE][FO_ARRAYS];
    load_lanes(pass, c, formats, span, at.offset, by, values);
    run_pipeline(pass, c, format_of(formats->of, FO_PARAM), values, by.vecs, sums);
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++) {
        if (!pass_writes(pass, c, array)) continue;
#if FO_MASTER_OR_INT8
        if (is_int8(pass, formats, array)) {
            store_int8(pass.rule, c, span, at, by, values, array);
            continue;
        }
#endif
        WITH_CONSTANT_FORMAT(format_of(formats->of, array), store_as, pass.rule, c,
                             span->data[array], at, by, values, array);
    }
}

/* A measuring pass takes a tile at most. */
FO_INLINE void run_span(fo_pass pass, const coefficients *shared, const fo_tensor *tensor,
                        const fo_span *where, fo_sums *total) {
    /* Local copies, which no store can alias, stay in registers. */
    const coefficients c = *shared;
    const fo_span span = *where;
    array_formats formats = formats_of(tensor);

    /* The hardware follows two wide streams better on its own. */
    const bool two_streams =
        BUNDLE == 1 && rule_has(pass.rule, FO_MAY_LACK_STATE) && c.reads < FO_BIT(FO_STATE);
    const int64_t ahead = two_streams            ? 0
                          : FO_NO_ELEMENT_STAGES ? PREFETCH_BYTES
                                                 : span.prefetch_bytes;
    vec_sums sums = vec_sums_zero();
    cursor at = start_of(&span);
    for (; at.offset + (int64_t)BUNDLE * FO_LANES <= span.count;
         at = advanced(at, BUNDLE * FO_LANES))
        run_lanes(pass, &c, &formats, &span, at, (stride){BUNDLE, FO_LANES, ahead}, &sums);
    /* With int8 state the rest goes block by block, whether that is two vecs or part of one. */
    if (FO_MASTER_OR_INT8 && (int)FO_LANES < (int)FO_INT8_BLOCK) {
        for (; formats.blocked && at.offset < span.count; at = advanced(at, FO_INT8_BLOCK))
            run_lanes(pass, &c, &formats, &span, at, (stride){2, FO_LANES, ahead}, &sums);
        formats.blocked = 0;
    }
    const int most = formats.blocked ? (int)FO_INT8_BLOCK : (int)FO_LANES;
    for (; at.offset < span.count; at = advanced(at, most)) {
        const int lanes = span.count - at.offset < most ? (int)(span.count - at.offset) : most;
        vec_sums tail = sums;
        run_lanes(pass, &c, &formats, &span, at, (stride){1, lanes, ahead}, &tail);
        if (pass.measuring) sums = vec_sums_select(vec_iota() < (real)lanes, tail, sums);
    }
    if (pass.measuring) sums_add(total, vec_sums_total(sums));
}
