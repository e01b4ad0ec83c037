/* Once per tensor, on its device: decides what this call does to it, and advances its counters. */
#pragma once

#include "core/matrices.h"
#include "core/pipeline.h"

/* A tensor's single numbers, from FO_STEP on. Those that it lacks read as 0. */
typedef struct {
    double value[FO_OPERANDS - FO_ARRAYS];
} counters;

#define COUNTER(counts, operand) ((counts)->value[(operand) - FO_ARRAYS])

FO_INLINE double read_number(const void *address, int format) {
    return format == FO_F64 ? *(const double *)address : *(const float *)address;
}

FO_INLINE counters read_counters(const fo_tensor *tensor) {
    counters counts;
    FO_UNROLL
    for (int i = FO_ARRAYS; i < FO_OPERANDS; i++)
        COUNTER(&counts, i) = tensor->data[i] ? read_number(tensor->data[i], tensor->format[i]) : 0;
    return counts;
}

FO_INLINE void write_counters(const fo_tensor *tensor, const counters *counts) {
    FO_UNROLL
    for (int i = FO_ARRAYS; i < FO_OPERANDS; i++) {
        if (!tensor->data[i]) continue;
        if (tensor->format[i] == FO_F64) *(double *)tensor->data[i] = COUNTER(counts, i);
        else *(float *)tensor->data[i] = (float)COUNTER(counts, i);
    }
}

FO_INLINE double read_option(const fo_group *group, int option) {
    return group->source[option] ? read_number(group->source[option], group->source_format[option])
                                 : group->value[option];
}

FO_INLINE rule_options read_rule_options(const fo_group *group) {
    rule_options options;
    FO_UNROLL
    for (int i = FO_COMMON_OPTIONS; i < FO_MAX_OPTIONS; i++)
        options.array[i - FO_COMMON_OPTIONS] = read_option(group, i);
    return options;
}

/* The number of the window that a given call is in, from 1; 0 if the tensors count for themselves.
 */
FO_INLINE double given_window(const fo_stages *stages, const fo_group *group) {
    return ceil(read_option(group, FO_GIVEN_STEP) / fmax(1.0, (double)stages->accumulation_steps));
}

FO_INLINE fo_progress read_progress(const fo_stages *stages, const fo_tensor *tensor,
                                    const fo_group *group, const counters *counts) {
    fo_progress at;
    at.lr = read_option(group, FO_LR);
    at.step = tensor->data[FO_STEP] ? COUNTER(counts, FO_STEP) : given_window(stages, group);
    at.param_epsilon =
        format_epsilon(tensor->data[FO_MASTER] ? (int)FO_F32 : tensor->format[FO_PARAM]);
    at.form = (fo_form)tensor->form;
    at.state_epsilon = tensor->data[FO_STATE] && format_bytes(tensor->format[FO_STATE]) <= 2
                           ? format_epsilon(tensor->format[FO_STATE])
                           : 0;
    at.totals = stages->rule_totals;
    at.gradient_scale = 1;
    at.decay = read_option(group, FO_DECOUPLED_WEIGHT_DECAY) != 0
                   ? read_option(group, FO_WEIGHT_DECAY)
                   : 0;
    at.measured = ~0U;
    at.unchanged = 0;
    at.idle = at.ignores_param = at.state_is_advanced = false;
    FO_UNROLL
    for (int i = 0; i < FO_MAX_SCALARS; i++) at.scalar[i] = COUNTER(counts, FO_SCALAR + i);
    at.single_precision = tensor->format[FO_SCALAR] != FO_F64;
    return at;
}

FO_INLINE void keep_scalars(counters *counts, const fo_progress *at) {
    FO_UNROLL
    for (int i = 0; i < FO_MAX_SCALARS; i++) COUNTER(counts, FO_SCALAR + i) = at->scalar[i];
}

/* Where a call falls in its accumulation window. Without accumulation each call is a window. */
typedef struct {
    bool closes;    /* this call is the window's last */
    bool has_grads; /* the tensor has something to learn from in this window */
    double calls;
} window;

FO_INLINE window advance_window(const fo_stages *stages, const fo_group *group,
                                const fo_tensor *tensor, counters *counts) {
    const double given = read_option(group, FO_GIVEN_STEP),
                 length = fmax(1.0, (double)stages->accumulation_steps);
    const double calls = given != 0 ? given - (given_window(stages, group) - 1) * length
                                    : COUNTER(counts, FO_WINDOW_CALLS) + 1;
    const double grads = COUNTER(counts, FO_WINDOW_GRADS) + (tensor->data[FO_GRAD] ? 1 : 0);
    const window now = {calls >= length && !stages->only_accumulates, grads > 0, calls};
    COUNTER(counts, FO_WINDOW_CALLS) = now.closes ? 0 : calls;
    COUNTER(counts, FO_WINDOW_GRADS) = now.closes ? 0 : grads;
    return now;
}

FO_INLINE double clip_factor(const fo_plan *plan, const fo_tensor *tensor) {
    const fo_stages *stages = &plan->stages;
    if (stages->max_grad_norm == 0) return 1;
    const double norm = stages->clip_each_tensor
                            ? sums_norm(&plan->tensor_sums[tensor - plan->tensors])
                            : *stages->grad_norm;
    const double factor = stages->max_grad_norm / (norm + stages->norm_eps);
    return factor > 1 ? 1 : factor; /* a NaN norm reaches every gradient, as in torch */
}

FO_INLINE void plan_update(int rule, coefficients *c, const fo_plan *plan, const fo_tensor *tensor,
                           counters *counts, double calls) {
    const fo_group *group = &plan->groups[tensor->group];
    COUNTER(counts, FO_STEP) += 1;
    fo_progress at = read_progress(&plan->stages, tensor, group, counts);
    const rule_options options = read_rule_options(group);
    at.gradient_scale =
        (read_option(group, FO_MAXIMIZE) != 0 ? -1 : 1) * clip_factor(plan, tensor) / calls;
    rule_prepare(rule, &c->rule, &options, &at);
    keep_scalars(counts, &at);
    if (at.idle) return;

    const bool decoupled = read_option(group, FO_DECOUPLED_WEIGHT_DECAY) != 0;
    c->l2 = decoupled ? 0 : read_option(group, FO_WEIGHT_DECAY);
    c->shrink = decoupled ? 1 - at.lr * at.decay : 1;
    c->scale = at.gradient_scale * (FO_NO_ELEMENT_STAGES ? c->unscale : 1);
    c->limit = plan->stages.max_grad_value;
    c->seed = rounding_seed(at.step);
    c->underflow_depth = underflow_depth(c->seed);
    if (group->stochastic_rounding) c->actions |= FO_ROUND_STOCHASTICALLY;
    c->actions |= FO_APPLY_RULE | (c->l2 != 0 ? FO_ADD_L2 : 0);
    c->unmeasured = ~at.measured & (FO_STATE_BITS | (c->l2 == 0 ? FO_BIT(FO_PARAM) : 0));
    c->reads |= tensor->arrays & ~FO_BIT(FO_AVERAGE);
    if (at.ignores_param && c->l2 == 0) c->reads &= ~FO_BIT(FO_PARAM);
    c->writes |= tensor->arrays & (FO_BIT(FO_PARAM) | FO_STATE_BITS) & ~factor_arrays(tensor) &
                 ~at.unchanged;
}

FO_INLINE void plan_average(coefficients *c, const fo_stages *stages, double given,
                            counters *counts) {
    const double count = given != 0 ? given : (COUNTER(counts, FO_AVERAGE_STEP) += 1);
    c->average_gain = count == 1 ? 1 : 1 - stages->ema_decay;
    c->reads |= FO_BIT(FO_PARAM) | FO_BIT(FO_AVERAGE);
    c->writes |= FO_BIT(FO_AVERAGE);
    if (stages->ema_overwrite_every && (int64_t)count % stages->ema_overwrite_every == 0) {
        c->actions |= FO_OVERWRITE;
        c->writes |= FO_BIT(FO_PARAM);
    }
}

/* Depends on nothing of the tensor but its group, its counters, and its operands' presence and
 * formats, unless each tensor is clipped by its own norm. */
FO_INLINE void decide(int rule, coefficients *c, const fo_plan *plan, const fo_tensor *tensor,
                      counters *counts) {
    const fo_stages *stages = &plan->stages;
    memset(c, 0, sizeof *c);
    if (stages->found_inf && *stages->found_inf != 0) return;
    c->unscale = stages->grad_scale ? 1 / (double)*stages->grad_scale : 1;

    const fo_group *group = &plan->groups[tensor->group];
    const double given = given_window(stages, group);
    const window now = advance_window(stages, group, tensor, counts);
    const unsigned grad = tensor->arrays & FO_BIT(FO_GRAD),
                   accumulator = tensor->arrays & FO_BIT(FO_ACCUMULATOR);
    if (rule == FO_RULE_norm) {
        c->scale = (FO_NO_ELEMENT_STAGES ? c->unscale : 1) / now.calls;
        c->actions = now.closes && now.has_grads ? FO_APPLY_RULE : 0;
        c->reads = grad | accumulator;
        return;
    }
    if (stages->grad_scale && !stages->keep_grads && !tensor->sparse) c->reads = c->writes = grad;
    if (!now.closes && grad) {
        c->actions |= FO_KEEP_SUM;
        c->reads |= grad | accumulator;
        c->writes |= accumulator;
    }
    if (now.closes && (now.has_grads || given != 0))
        c->writes |= accumulator; /* cleared, even if skipped */
    if (now.closes && stages->last_grad_norm) c->actions |= FO_REPORT_NORM;
    if (now.closes && stages->skip_nonfinite && !isfinite(*stages->grad_norm)) return;
    if (now.closes && now.has_grads) plan_update(rule, c, plan, tensor, counts, now.calls);
    if (tensor->data[FO_AVERAGE] && (now.closes || stages->ema_every_call))
        plan_average(c, stages, given, counts);
    if (c->reads & FO_BIT(FO_PARAM)) c->reads |= tensor->arrays & FO_BIT(FO_MASTER);
    if (c->writes & FO_BIT(FO_PARAM)) c->writes |= tensor->arrays & FO_BIT(FO_MASTER);
}

FO_INLINE void commit(int rule, const fo_plan *plan, const fo_segment *segment, int32_t index,
                      const coefficients *c, const counters *counts) {
    *coefficients_of(plan, segment, index) = *c;
    if (rule == FO_RULE_norm) return; /* measuring changes nothing */
    write_counters(&plan->tensors[index], counts);
    if (index == 0 && (c->actions & FO_REPORT_NORM))
        *plan->stages.last_grad_norm = *plan->stages.grad_norm;
}

FO_INLINE void prepare_tensor(int rule, const fo_plan *plan, const fo_segment *segment,
                              int32_t index) {
    counters counts = read_counters(&plan->tensors[index]);
    coefficients c;
    decide(rule, &c, plan, &plan->tensors[index], &counts);
    commit(rule, plan, segment, index, &c, &counts);
}

FO_INLINE void conclude_tensor(int rule, const fo_plan *plan, const fo_segment *segment,
                               int32_t index) {
    coefficients *c = coefficients_of(plan, segment, index);
    if (!(c->actions & FO_APPLY_RULE)) return;
    const fo_tensor *tensor = &plan->tensors[index];
    const fo_group *group = &plan->groups[tensor->group];
    counters counts = read_counters(tensor);
    fo_progress at = read_progress(&plan->stages, tensor, group, &counts);
    const rule_options options = read_rule_options(group);
    at.state_is_advanced = advances_early(rule);
    rule_conclude(rule, &c->rule, &options, &at, &plan->tensor_sums[index], (double)tensor->size);
    if (at.idle) c->writes = 0;
    keep_scalars(&counts, &at);
    write_counters(tensor, &counts);
}

FO_INLINE void carry_group(int rule, const fo_plan *plan, int32_t index) {
    /* Only tensors in double stand for groups. */
    const fo_stages *stages = &plan->stages; // NOLINT(clang-analyzer-deadcode.DeadStores)
    if (!FO_DOUBLE || (stages->found_inf && *stages->found_inf != 0)) return;
    if (stages->window_calls && read_number(stages->window_calls, stages->window_format) != 0)
        return;
    if (stages->skip_nonfinite && !isfinite(*stages->grad_norm)) return;
    const fo_tensor *tensor = &plan->tensors[index];
    const fo_group *group = &plan->groups[tensor->group];
    const counters counts = {{0}};
    const fo_progress at = read_progress(stages, tensor, group, &counts);
    rule_options options = read_rule_options(group);
    rule_carry(rule, &options, &at);
    FO_UNROLL
    for (int i = FO_COMMON_OPTIONS; i < FO_MAX_OPTIONS; i++)
        if (i >= fo_first_carried(rule_traits(rule)) && group->source[i])
            *(double *)group->source[i] = options.array[i - FO_COMMON_OPTIONS];
}
