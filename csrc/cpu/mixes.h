/* Loops of their own for the usual mixes of formats and stages, under the rules that see most use.
 * They are the common loop with its decisions made constant, which makes it up to twice as fast. */
#pragma once

#include "cpu/turns.h"

typedef struct {
    fo_format param, state;
    unsigned others; /* further arrays that it writes. The gradient is one under a loss scale. */
    bool only_accumulates;
} mix;

/* A rule with rows takes only the first list: its states arrive as fp32 factors. The portable lanes
 * seldom run, and are slow to compile. */
// clang-format off
#if FO_THIS_LAYOUT == FO_LAYOUT_mixed && !defined(FO_ISA_PORTABLE)
#define ROW_MIXES(X) \
    X(FO_BF16, FO_F32)
#define OTHER_MIXES(X) \
    X(FO_F32, FO_BF16) \
    X(FO_F32, FO_INT8) \
    X(FO_F32, FO_F32, FO_BIT(FO_GRAD)) \
    X(FO_F32, FO_F32, FO_BIT(FO_AVERAGE)) \
    X(FO_F32, FO_F32, FO_BIT(FO_ACCUMULATOR)) \
    X(FO_F32, FO_F32, FO_BIT(FO_ACCUMULATOR), true) \
    X(FO_BF16, FO_F32, FO_BIT(FO_MASTER)) \
    X(FO_BF16, FO_BF16, FO_BIT(FO_AVERAGE)) \
    X(FO_BF16, FO_BF16, FO_BIT(FO_ACCUMULATOR)) \
    X(FO_BF16, FO_BF16, FO_BIT(FO_ACCUMULATOR), true)
#elif FO_THIS_LAYOUT == FO_LAYOUT_bf16plus && !defined(FO_ISA_PORTABLE)
#define ROW_MIXES(X)
#define OTHER_MIXES(X) \
    X(FO_BF16, FO_INT8) \
    X(FO_BF16, FO_INT8, FO_BIT(FO_MASTER))
#else
#define ROW_MIXES(X)
#define OTHER_MIXES(X)
#endif
// clang-format on

/* A bit for each state that the rule has under its usual options. */
FO_INLINE unsigned usual_states(int rule) {
#define X(name, count) \
    if (rule == FO_RULE_##name) return (FO_BIT(count) - 1) << FO_STATE;
    FO_MOST_USED_RULES(X)
#undef X
    return 0;
}

FO_INLINE array_formats formats_in(int rule, mix m) {
    array_formats formats = {.blocked = m.state == FO_INT8 ? usual_states(rule) : 0};
    FO_EACH (array, FO_ARRAYS)
        formats.of[array] = array < FO_STATE         ? m.param
                            : array < FO_ACCUMULATOR ? m.state
                            : array == FO_MASTER     ? FO_BF16
                                                     : FO_F32;
    return formats;
}

/* `c`, with what the mix fixes. */
FO_INLINE coefficients coefficients_in(int rule, mix m, coefficients c) {
    const unsigned states = usual_states(rule);
    c.reads = FO_BIT(FO_GRAD) | m.others;
    c.writes = m.others;
    if (m.only_accumulates) {
        c.actions = FO_KEEP_SUM;
    } else {
        c.reads |= FO_BIT(FO_PARAM) | states;
        c.writes |= FO_BIT(FO_PARAM) | (rule_has(rule, FO_ROW_STATE) ? 0 : states);
        c.actions = (c.actions & FO_ADD_L2) | FO_APPLY_RULE | FO_ROUND_STOCHASTICALLY;
    }
    if (!(m.others & FO_BIT(FO_GRAD))) c.unscale = 1;
    c.limit = 0;
    return c;
}

FO_INLINE bool is_mix(int rule, mix m, const coefficients *c, const fo_tensor *tensor) {
    const coefficients fixed = coefficients_in(rule, m, *c);
    const array_formats expected = formats_in(rule, m);
    const bool ignores_rounding = m.param == FO_F32 || m.others & FO_BIT(FO_MASTER);
    const unsigned ignored = FO_REPORT_NORM | (ignores_rounding ? FO_ROUND_STOCHASTICALLY : 0);
    if (c->reads != fixed.reads || c->writes != fixed.writes) return false;
    bool same =
        !((c->actions ^ fixed.actions) & ~ignored) && c->unscale == fixed.unscale && c->limit == 0;
    FO_EACH (array, FO_ARRAYS)
        same =
            same && (!(fixed.reads & FO_BIT(array)) || tensor->format[array] == expected.of[array]);
    return same;
}

/* Part of a span, and where its sums go. */
typedef struct {
    const coefficients *c;
    const fo_tensor *tensor;
    const fo_span *span;
    int64_t offset, end;
    vec_sums *sums;
} stretch;

FO_INLINE bool run_if_mix(fo_pass pass, mix m, stretch *part) {
    if (!is_mix(pass.rule, m, part->c, part->tensor)) return false;
    const coefficients c = coefficients_in(pass.rule, m, *part->c);
    const array_formats formats = formats_in(pass.rule, m);
    const fo_span span = *part->span;
    const turn by = {m.state == FO_INT8 ? MOST_VECS : 2, FO_LANES, span.prefetch_bytes,
                     interleaves(pass), .has_few_branches = true};
    vec_sums sums = vec_sums_zero();
    part->offset = run_turns(pass, &c, &formats, &span, part->offset, part->end, by, &sums);
    if (pass.measuring) *part->sums = sums;
    return true;
}

/* The conditions are constant expressions, so that what they rule out is never even inlined. */
#define TRY(...) \
    if (run_if_mix(pass, (mix){__VA_ARGS__}, part)) return;
#define MIX_LOOPS(function, name, measuring)                                      \
    static __attribute__((noinline, unused)) void function(stretch *part) {       \
        const fo_pass pass __attribute__((unused)) = {FO_RULE_##name, measuring}; \
        if (!(measuring) || (int)name##_kind == (int)FO_MEASURING) {              \
            ROW_MIXES(TRY)                                                        \
            if (!(name##_traits & FO_ROW_STATE)) {                                \
                OTHER_MIXES(TRY)                                                  \
            }                                                                     \
        }                                                                         \
    }
#define X(name, count) \
    MIX_LOOPS(update_mixes_##name, name, false) MIX_LOOPS(measure_mixes_##name, name, true)
FO_MOST_USED_RULES(X)
#undef X

/* If the tensor has one of the mixes, runs whole turns, starts the sums, and advances the offset.
 */
FO_INLINE void run_mix(fo_pass pass, stretch *part) {
#define X(name, count)                                    \
    if (FO_MASTER_OR_INT8 && pass.rule == FO_RULE_##name) \
        (pass.measuring ? measure_mixes_##name : update_mixes_##name)(part);
    FO_MOST_USED_RULES(X)
#undef X
}
