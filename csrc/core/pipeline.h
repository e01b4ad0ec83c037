/* What happens to one `vec` of elements between its load and its store: the stages and the rule. */
#pragma once

#include "core/dispatch.h"
#include "core/plan.h"
#include "formats/int8.h"
#include "formats/master.h"

#define FO_STATE_BITS ((FO_BIT(FO_MAX_STATES) - 1) << FO_STATE)

enum {
    FO_APPLY_RULE = 1,
    FO_KEEP_SUM = 2,  /* the accumulator takes the gradient; otherwise it is cleared */
    FO_OVERWRITE = 4, /* the parameter takes its average */
    FO_REPORT_NORM = 8,
    FO_ADD_L2 = 16,
    FO_ROUND_STOCHASTICALLY = 64, /* the parameter too */
};

/* All that a chunk needs to know of this call. Uniform over a tensor, and so is every branch. */
typedef struct {
    uint16_t reads, writes;   /* a bit for each array; one that is not read is zero */
    uint16_t underflow_depth; /* of int8 state */
    uint8_t actions;
    uint8_t
        unmeasured; /* of the parameter and the states, those that the first pass leaves unread */
    uint32_t seed;
    real unscale;      /* 1 / loss scale */
    real scale, limit; /* sign, mean over the window and norm clipping; value clipping */
    real l2, shrink;   /* the two kinds of weight decay */
    real average_gain;
    rule_coefficients rule;
} coefficients;

static_assert(FO_ACCUMULATOR <= 8 && FO_ARRAYS <= 16 && FO_VIEWS <= 32,
              "the masks of arrays and operands are full");
static_assert(sizeof(coefficients) <= FO_COEFFICIENT_BYTES, "a rule has too many coefficients");

FO_INLINE coefficients *coefficients_of(const fo_plan *plan, const fo_segment *segment,
                                        int32_t tensor) {
    char *first = plan->coefficients + (int64_t)segment->first_tensor * FO_COEFFICIENT_BYTES;
    return (coefficients *)first + (tensor - segment->first_tensor);
}

/* One kernel: both fields are compile-time constants wherever it is used. */
typedef struct {
    int rule;
    bool measuring;
} fo_pass;

/* Whether a pass has anything to do for a tensor. */
FO_INLINE bool pass_runs(fo_pass pass, const coefficients *c) {
    return pass.measuring ? (c->actions & FO_APPLY_RULE) != 0 : c->writes != 0;
}

FO_INLINE bool pass_knows(fo_pass pass, int array) {
    if (array == FO_MASTER) return FO_MASTER_OR_INT8 && pass.rule != FO_RULE_norm;
    if (array >= FO_ACCUMULATOR)
        return !FO_NO_ELEMENT_STAGES && !(pass.measuring && array == FO_AVERAGE);
    if (array == FO_PARAM) return pass.rule != FO_RULE_norm;
    return array < FO_STATE + rule_state_count(pass.rule);
}

/* Where state is stored exactly, the first pass may write it. The second then needs no gradient. */
FO_INLINE bool advances_early(int rule) {
    return rule_has(rule, FO_ADVANCES_EARLY) &&
           (FO_THIS_LAYOUT == FO_LAYOUT_f32 || FO_THIS_LAYOUT == FO_LAYOUT_f16);
}

FO_INLINE bool pass_reads(fo_pass pass, const coefficients *c, int array) {
    if (advances_early(pass.rule) && array == FO_GRAD) return pass.measuring;
    if (rule_scratch(pass.rule) >= 0) {
        const bool is_staged = array == FO_GRAD || array == FO_ACCUMULATOR;
        if (FO_BIT(array) & FO_STATE_BITS)
            return array == (pass.measuring ? FO_STATE : rule_scratch(pass.rule) + 1) &&
                   (c->reads & FO_BIT(array));
        if (pass.measuring && !is_staged && !(c->actions & FO_ADD_L2)) return false;
        if (!pass.measuring && is_staged && (c->actions & FO_APPLY_RULE) &&
            !(c->writes & FO_BIT(FO_GRAD)))
            return false;
    }
    if (pass.measuring && array != FO_GRAD && array != FO_ACCUMULATOR &&
        (c->unmeasured & FO_BIT(array == FO_MASTER ? (int)FO_PARAM : array)))
        return false;
    if (!pass.measuring && (rule_traits(pass.rule) >> FO_ONLY_MEASURED_SHIFT & FO_BIT(array)))
        return false;
    return pass_knows(pass, array) &&
           ((FO_NO_ELEMENT_STAGES && array < FO_STATE) || (c->reads & FO_BIT(array)));
}

FO_INLINE bool pass_writes(fo_pass pass, const coefficients *c, int array) {
    if (rule_scratch(pass.rule) >= 0 && (FO_BIT(array) & FO_STATE_BITS))
        return pass.measuring && (array == FO_STATE || array == rule_scratch(pass.rule));
    if (advances_early(pass.rule) && array >= FO_STATE)
        return pass.measuring && pass_knows(pass, array);
    if (pass.measuring || !pass_knows(pass, array)) return false;
    return FO_NO_ELEMENT_STAGES && array < FO_STATE ? array == FO_PARAM
                                                    : (c->writes & FO_BIT(array)) != 0;
}

/* `blocked` is the tensor's. */
FO_INLINE bool is_blocked(fo_pass pass, unsigned blocked, int array) {
    return FO_MASTER_OR_INT8 && !rule_has(pass.rule, FO_ROW_STATE) && rule_scratch(pass.rule) < 0 &&
           pass_knows(pass, array) && (blocked & FO_STATE_BITS & FO_BIT(array));
}

FO_INLINE bool rule_divides(int rule, int array) {
    return rule_has(rule, FO_BIT(FO_DIVISORS_SHIFT + array));
}

/* Of an array that is not blocked. */
FO_INLINE int format_of(const uint8_t *formats, int array) {
    if (FO_THIS_LAYOUT == FO_LAYOUT_mixed) return formats[array];
    if (FO_THIS_LAYOUT == FO_LAYOUT_bf16 || FO_THIS_LAYOUT == FO_LAYOUT_bf16plus) return FO_BF16;
    if (FO_THIS_LAYOUT == FO_LAYOUT_f16 && array < FO_STATE) return FO_F16;
    return FO_DOUBLE ? FO_F64 : FO_F32;
}

#if !FO_DOUBLE
/* State always rounds stochastically, or slow averages would freeze. */
FO_INLINE bool rounds_to_nearest(int rule, const coefficients *c, int array) {
    if (array == FO_PARAM) return !(c->actions & FO_ROUND_STOCHASTICALLY);
    return array == FO_GRAD || array == rule_scratch(rule);
}

/* An odd multiple of a uniform seed is uniform, so each array gets noise of its own. */
FO_INLINE vec_bits array_noise(const coefficients *c, int array, vec_bits phase) {
    return phase + c->seed * (1U + 0x2545F492U * (unsigned)array);
}

FO_INLINE vec_halves encode_array(int rule, const coefficients *c, int array, int format, vec x,
                                  vec_bits phase) {
    if (array == FO_MASTER) return vec_upper_halves(vec_to_bits(x));
    if (rounds_to_nearest(rule, c, array)) return encode_nearest(format, x);
    return encode_stochastic(format, x, array_noise(c, array, phase));
}
#endif

/* The functions below take a bundle: `count` sets of one vec for each array, where `count` is a
 * constant. Each stage runs over the whole bundle, so that its branch is taken once. */
enum { FO_LARGEST_BUNDLE = 8 };

/* The gradients as the rule sees them. Leaves gradient and accumulator as they are to be stored. */
FO_INLINE void stage_gradients(const coefficients *c, vec (*values)[FO_ARRAYS], int count,
                               vec *grads) {
    FO_EACH (i, count) grads[i] = values[i][FO_GRAD] *= FO_NO_ELEMENT_STAGES ? 1 : c->unscale;
    if (!FO_NO_ELEMENT_STAGES && ((c->reads | c->writes) & FO_BIT(FO_ACCUMULATOR))) {
        FO_EACH (i, count) {
            grads[i] += values[i][FO_ACCUMULATOR];
            values[i][FO_ACCUMULATOR] = c->actions & FO_KEEP_SUM ? grads[i] : vec_splat(0);
        }
    }
    FO_EACH (i, count) grads[i] *= c->scale;
    if (!FO_NO_ELEMENT_STAGES && c->limit != 0) {
        FO_EACH (i, count) grads[i] = vec_clamp(grads[i], -c->limit, c->limit);
    }
    if (c->actions & FO_ADD_L2) {
        FO_EACH (i, count) grads[i] += c->l2 * values[i][FO_PARAM];
    }
}

/* For a rule that skips absent rows, a window's sum is +0 only in rows that it has not been given.
 * In the others a zero is made -0. */
FO_INLINE bool marks_rows(int rule, const coefficients *c) {
    return rule_has(rule, FO_SKIPS_ABSENT_ROWS) && (c->reads & FO_BIT(FO_ACCUMULATOR));
}

FO_INLINE vec marked(vec x, vec_mask absent) {
    return vec_select(absent, vec_splat(0), vec_select(x == 0, vec_splat((real)-0.0), x));
}

FO_INLINE void stage_marked_gradient(const coefficients *c, vec (*values)[FO_ARRAYS], vec *grad) {
    vec *sum = &(*values)[FO_ACCUMULATOR];
    const vec_mask absent = vec_is_plus_zero(c->reads & FO_BIT(FO_GRAD) ? vec_splat(1) : *sum);
    stage_gradients(c, values, 1, grad);
    *grad = marked(*grad, absent);
    if (c->actions & FO_KEEP_SUM) *sum = marked(*sum, absent);
}

FO_INLINE void apply_rule(fo_pass pass, const coefficients *c, vec *values, vec grad,
                          vec_sums *sums) {
    rule_state state;
    FO_EACH (i, FO_MAX_STATES) state.array[i] = values[FO_STATE + i];
    vec param = values[FO_PARAM] * c->shrink;
    if (pass.measuring) rule_measure(pass.rule, &c->rule, param, grad, &state, sums);
    else rule_update(pass.rule, &c->rule, &param, grad, &state);
    values[FO_PARAM] = param;
    FO_EACH (i, FO_MAX_STATES) values[FO_STATE + i] = state.array[i];
}

FO_INLINE void advance_averages(const coefficients *c, int param_format, vec (*values)[FO_ARRAYS],
                                int count) {
    /* It follows the weight as it will be stored, unless that is chosen at random. */
    const bool exact = (c->reads & FO_BIT(FO_MASTER)) || (c->actions & FO_ROUND_STOCHASTICALLY);
    if (!exact && !FO_DOUBLE && param_format != FO_F32) {
        FO_EACH (i, count) values[i][FO_PARAM] = round_to_format(param_format, values[i][FO_PARAM]);
    }
    if (c->average_gain == 1) {
        FO_EACH (i, count) values[i][FO_AVERAGE] = values[i][FO_PARAM];
    } else {
        FO_EACH (i, count)
            values[i][FO_AVERAGE] +=
                c->average_gain * (values[i][FO_PARAM] - values[i][FO_AVERAGE]);
    }
    if (c->actions & FO_OVERWRITE) {
        FO_EACH (i, count) values[i][FO_PARAM] = values[i][FO_AVERAGE];
    }
}

FO_INLINE void run_pipeline(fo_pass pass, const coefficients *c, int param_format,
                            vec (*values)[FO_ARRAYS], int count, vec_sums *sums) {
#if !FO_DOUBLE
    if (pass_reads(pass, c, FO_MASTER)) {
        FO_EACH (i, count)
            values[i][FO_PARAM] =
                join_master(param_format, values[i][FO_PARAM], values[i][FO_MASTER]);
    }
#endif
    vec grads[FO_LARGEST_BUNDLE];
    if (!FO_NO_ELEMENT_STAGES && marks_rows(pass.rule, c)) {
        FO_EACH (i, count) stage_marked_gradient(c, &values[i], &grads[i]);
    } else {
        stage_gradients(c, values, count, grads);
    }
    if (pass.measuring || FO_NO_ELEMENT_STAGES || (c->actions & FO_APPLY_RULE)) {
        FO_EACH (i, count) apply_rule(pass, c, values[i], grads[i], sums);
    }
    if (pass_writes(pass, c, FO_AVERAGE)) advance_averages(c, param_format, values, count);
#if !FO_DOUBLE
    if (pass_writes(pass, c, FO_MASTER)) {
        FO_EACH (i, count) split_master(param_format, &values[i][FO_PARAM], &values[i][FO_MASTER]);
    }
#endif
}
