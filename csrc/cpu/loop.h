/* The CPU's inner loop: whole turns over a span, and then its rest. */
#pragma once

#include "cpu/mixes.h"
#include "cpu/squares.h"

enum { PREFETCH_BYTES = 2048 };

/* Vecs in a turn. They share its branches for formats and stages, but compete for registers. */
FO_INLINE int vecs_for(int rule) {
#ifdef FO_ISA_PORTABLE
    return 2; /* which is quicker to compile */
#else
    if (FO_THIS_LAYOUT == FO_LAYOUT_mixed) return MOST_VECS;
    const bool is_short = rule_has(rule, FO_MAY_LACK_STATE);
    /* A short loop that bursts through several cache lines of each array loses up to a quarter of
     * memory's speed. */
    if (is_short && sizeof(vec) == 64 && (FO_THIS_LAYOUT == FO_LAYOUT_f32 || FO_DOUBLE)) return 1;
    return is_short || FO_THIS_LAYOUT == FO_LAYOUT_f16 ? MOST_VECS : 2;
#endif
}

/* Rounding can turn a NaN into zero, but only one with bits in its lower half. Those of 16-bit
 * arrays and of invalid operations have none, and a CPU passes a NaN's bits on. That leaves the
 * coefficients. */
FO_INLINE bool has_nan(const coefficients *c) {
    enum { FIRST = offsetof(coefficients, unscale), COUNT = (sizeof *c - FIRST) / sizeof(float) };
    float numbers[COUNT];
    memcpy(numbers, (const char *)c + FIRST, sizeof numbers);
    int found = 0;
    FO_EACH (i, COUNT) found |= numbers[i] != numbers[i];
    return found;
}

/* What is left after the whole turns. */
FO_INLINE void run_rest(fo_pass pass, const coefficients *c, array_formats formats,
                        const fo_span *span, int64_t offset, int64_t end, vec_sums *sums) {
    /* With int8 state it goes block by block, whether that is two vecs or part of one. */
    if (FO_MASTER_OR_INT8 && (int)FO_LANES < (int)FO_INT8_BLOCK) {
        if (formats.blocked)
            offset = run_turns(pass, c, &formats, span, offset, end, (turn){2, FO_LANES}, sums);
        formats.blocked = 0;
    }
    const int most = formats.blocked ? (int)FO_INT8_BLOCK : (int)FO_LANES;
    for (; offset < end; offset += most) {
        const turn by = {1, end - offset < most ? (int)(end - offset) : most, .is_one_block = true};
        vec_sums all = *sums;
        run_turn(pass, c, &formats, span, cursor_at(span, offset, by), by, &all);
        if (pass.measuring) *sums = vec_sums_select(vec_iota() < (real)by.lanes, all, *sums);
    }
}

FO_INLINE void run_span(fo_pass pass, const coefficients *shared, const fo_tensor *tensor,
                        const fo_span *where, fo_sums *total) {
    /* Local copies, which no store can alias, stay in registers. */
    const coefficients c = *shared;
    const fo_span span = *where;
    const array_formats formats = formats_of(tensor);

    /* The hardware follows two wide streams better on its own. */
    const bool two_streams = (FO_THIS_LAYOUT == FO_LAYOUT_f32 || FO_DOUBLE) &&
                             rule_has(pass.rule, FO_MAY_LACK_STATE) && c.reads < FO_BIT(FO_STATE);
    const turn by = {vecs_for(pass.rule), FO_LANES, two_streams ? 0 : span.prefetch_bytes,
                     interleaves(pass), .has_few_branches = FO_NO_ELEMENT_STAGES};
    int64_t offset = 0;
    do {
        const int64_t end =
            pass.measuring && span.count - offset > FO_TILE ? offset + FO_TILE : span.count;
        /* Plain squares are three times as quick as add_square's, and seldom come near overflow. */
        const real plain = pass.rule == FO_RULE_norm
                               ? sum_of_squares((gradients){&c, &formats, &span}, offset, end)
                               : INFINITY;
        if (plain < FO_HUGE * FO_HUGE) {
            total->first += plain;
            offset = end;
            continue;
        }
        vec_sums sums = vec_sums_zero();
        if (!by.interleaved || !has_nan(shared)) {
            vec_sums begun = sums;
            stretch part = {shared, tensor, where, offset, end, &begun};
            run_mix(pass, &part);
            sums = begun;
            offset = run_turns(pass, &c, &formats, &span, part.offset, end, by, &sums);
        }
        run_rest(pass, &c, formats, &span, offset, end, &sums);
        if (pass.measuring) sums_add(total, vec_sums_total(sums));
        offset = end;
    } while (pass.measuring && offset < span.count);
}
