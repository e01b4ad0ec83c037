/* A turn of the inner loop: load vecs of each array in its format, run the pipeline, store. */
#pragma once

#include "cpu/int8.h"
#include "cpu/kernels.h"
#include "cpu/moves.h"

enum { MOST_VECS = 4 };

/* What a turn handles: whole vecs, or the first lanes of one. All but `lanes` and `prefetch_bytes`
 * are constants. */
typedef struct {
    int vecs, lanes;
    int64_t prefetch_bytes;
    /* One vec has the even elements and the next the odd ones. That needs no shuffles, if no array
     * has more than 16 bits. The turn then takes it that no NaN has bits in its lower half. */
    bool interleaved;
    bool has_few_branches;
    bool is_one_block; /* of int8 state, and so maybe less than two vecs */
} turn;

/* Sums keep the order of memory, so as to be the same in every layout. */
FO_INLINE bool interleaves(fo_pass pass) {
    return (FO_THIS_LAYOUT == FO_LAYOUT_bf16 || FO_THIS_LAYOUT == FO_LAYOUT_bf16plus) &&
           !pass.measuring;
}

/* Where a loop stands in its span. */
typedef struct {
    int64_t offset;
#if !FO_DOUBLE
    vec_bits phase;
#endif
} cursor;

FO_INLINE cursor cursor_at(const fo_span *span, int64_t offset, turn by) {
#if FO_DOUBLE
    return (cursor){offset};
#else
    const vec_bits phase = noise_phase(span->index + offset);
    return (cursor){offset, by.interleaved ? phase + noise_phase(0) : phase};
#endif
}

FO_INLINE cursor advanced(cursor at, int elements) {
    at.offset += elements;
#if !FO_DOUBLE
    at.phase += (unsigned)elements * FO_PHASE_STEP;
#endif
    return at;
}

#if !FO_DOUBLE
FO_INLINE vec_bits phase_of(cursor at, turn by, int i) {
    return advanced(at, by.interleaved ? i / 2 * FO_WORDS + i % 2 : i * FO_LANES).phase;
}

/* These go between two vecs and their upper halves in the order of memory. */
FO_INLINE words joined(turn by, vec_bits first, vec_bits second) {
    return by.interleaved ? words_pair(first, second) : words_join(first, second);
}

FO_INLINE void split(turn by, words both, vec (*values)[FO_ARRAYS], int array) {
    const int count = by.vecs > 1 ? 2 : 1;
    FO_EACH (i, count)
        values[i][array] = by.interleaved ? words_to_vec(both, i) : words_part(both, i);
}

FO_INLINE vec_bits rounded_for_bf16(int rule, const coefficients *c, int array, turn by, vec x,
                                    vec_bits phase) {
    if (array == FO_MASTER ||
        (FO_MASTER_OR_INT8 && array == FO_PARAM && c->writes & FO_BIT(FO_MASTER)))
        return vec_to_bits(x); /* split_master has done it */
    const vec_bits increment = rounds_to_nearest(rule, c, array)
                                   ? bf16_nearest_increment(x)
                                   : bf16_stochastic_increment(array_noise(c, array, phase));
    return by.interleaved ? vec_to_bits(x) + increment : add_unless_nan(x, increment);
}

/* Nearly all weights are. Rounding takes half the work if it need not allow for the others. */
FO_INLINE bool are_normal_in_f16(turn by, vec (*values)[FO_ARRAYS], int array) {
    vec_mask all = vec_abs(values[0][array]) >= F16_LEAST_NORMAL;
    FO_EACH (i, by.vecs - 1) all &= vec_abs(values[i + 1][array]) >= F16_LEAST_NORMAL;
    return __builtin_expect(vec_all(all), 1);
}
#endif

/* In these two `format` is a constant. */
FO_INLINE void load_as(int format, const char *data, int64_t offset, turn by,
                       vec (*values)[FO_ARRAYS], int array) {
    const int bytes = format_bytes(format) * FO_LANES;
    const char *from = data + offset * format_bytes(format);
    FO_UNROLL
    for (int i = 0; i < by.vecs; i++, from += bytes) {
        if (i * bytes % 64 == 0) __builtin_prefetch(from + by.prefetch_bytes);
        if (!by.interleaved) values[i][array] = load_lanes(format, from, by.lanes);
#if !FO_DOUBLE
        if (by.interleaved && i % 2 == 0) {
            words both;
            memcpy(&both, from, sizeof both);
            split(by, both, &values[i], array);
        }
#endif
    }
}

FO_INLINE void store_as(int format, int rule, const coefficients *c, char *data, cursor at, turn by,
                        vec (*values)[FO_ARRAYS], int array) {
    const int bytes = format_bytes(format) * FO_LANES;
    char *to = data + at.offset * format_bytes(format);
#if !FO_DOUBLE
    if (format == FO_BF16 && by.vecs > 1) {
        FO_UNROLL
        for (int i = 0; i < by.vecs; i += 2, to += sizeof(words)) {
            vec_bits rounded[2];
            FO_EACH (j, 2)
                rounded[j] = rounded_for_bf16(rule, c, array, by, values[i + j][array],
                                              phase_of(at, by, i + j));
            const words both = joined(by, rounded[0], rounded[1]);
            memcpy(to, &both, sizeof both);
        }
        return;
    }
    if (FO_THIS_LAYOUT == FO_LAYOUT_f16 && format == FO_F16 && by.vecs > 1 &&
        !rounds_to_nearest(rule, c, array) && are_normal_in_f16(by, values, array)) {
        FO_EACH (i, by.vecs) {
            const vec_halves stored = vec_to_f16(
                cut_for_f16(values[i][array], array_noise(c, array, phase_of(at, by, i))));
            memcpy(to + (int64_t)i * bytes, &stored, sizeof stored);
        }
        return;
    }
#endif
    FO_UNROLL
    for (int i = 0; i < by.vecs; i++, to += bytes) {
#if !FO_DOUBLE
        if (format != FO_F32) {
            const vec_halves stored =
                encode_array(rule, c, array, format, values[i][array], phase_of(at, by, i));
            write_lanes(to, &stored, sizeof stored, by.lanes);
            continue;
        }
#endif
        write_lanes(to, &values[i][array], sizeof(vec), by.lanes);
    }
}

#if !FO_DOUBLE
// NOLINTBEGIN(clang-analyzer-security.ArrayBound): it cannot see that only states are blocked
FO_INLINE int8_blocks blocks_at(const fo_span *span, int array, int64_t offset, turn by) {
    return (int8_blocks){span->data[array] + offset,
                         span->scales.of_state[array - FO_STATE] + (uint64_t)offset / FO_INT8_BLOCK,
                         by.is_one_block ? FO_INT8_BLOCK : FO_WORDS};
}
// NOLINTEND(clang-analyzer-security.ArrayBound)

FO_INLINE void load_int8(int rule, const fo_span *span, int64_t offset, turn by,
                         vec (*values)[FO_ARRAYS], int array) {
    __builtin_prefetch(span->data[array] + offset + by.prefetch_bytes);
    FO_UNROLL
    for (int i = 0; i < by.vecs; i += 2, offset += FO_WORDS)
        split(by, load_blocks(rule_divides(rule, array), blocks_at(span, array, offset, by)),
              &values[i], array);
}

FO_INLINE void store_int8(int rule, const coefficients *c, const fo_span *span, cursor at, turn by,
                          vec (*values)[FO_ARRAYS], int array) {
    FO_UNROLL
    for (int i = 0; i < by.vecs; i += 2) {
        const vec second = values[by.vecs > 1 ? i + 1 : i][array];
        store_blocks(rule_divides(rule, array), c,
                     blocks_at(span, array, at.offset + (int64_t)i * FO_LANES, by),
                     joined(by, round_for_int8(values[i][array], c->seed, phase_of(at, by, i)),
                            round_for_int8(second, c->seed, phase_of(at, by, i + 1))));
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

FO_INLINE void load_arrays(fo_pass pass, const coefficients *c, const array_formats *formats,
                           const fo_span *span, int64_t offset, turn by, vec (*values)[FO_ARRAYS]) {
    FO_EACH (array, FO_ARRAYS) {
        FO_EACH (i, by.vecs) values[i][array] = vec_splat(0);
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

FO_INLINE void store_arrays(fo_pass pass, const coefficients *c, const array_formats *formats,
                            const fo_span *span, cursor at, turn by, vec (*values)[FO_ARRAYS]) {
    FO_UNROLL
    for (int i = 0; i < FO_ARRAYS; i++) {
        /* The parameter is the last to be ready. Among many branches, though, this order costs. */
        const int array = by.has_few_branches ? FO_ARRAYS - 1 - i : i;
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

FO_INLINE void run_turn(fo_pass pass, const coefficients *c, const array_formats *formats,
                        const fo_span *span, cursor at, turn by, vec_sums *sums) {
    vec values[MOST_VECS][FO_ARRAYS];
    load_arrays(pass, c, formats, span, at.offset, by, values);
    run_pipeline(pass, c, format_of(formats->of, FO_PARAM), values, by.vecs, sums);
    store_arrays(pass, c, formats, span, at, by, values);
}

/* Gives the offset after as many whole turns as fit between `offset` and `end`. */
FO_INLINE int64_t run_turns(fo_pass pass, const coefficients *c, const array_formats *formats,
                            const fo_span *span, int64_t offset, int64_t end, turn by,
                            vec_sums *sums) {
    const int elements = by.vecs * FO_LANES;
    cursor at = cursor_at(span, offset, by);
    for (; at.offset + elements <= end; at = advanced(at, elements))
        run_turn(pass, c, formats, span, at, by, sums);
    return at.offset;
}
