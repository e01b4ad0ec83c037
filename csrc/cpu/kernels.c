/* The CPU kernels. Compiled once for each instruction set (FO_ISA) and layout (FO_LAYOUT). */
#include "core/prepare.h"
#include "cpu/bands.h"
#include "cpu/rows.h"

#define KERNEL(name, rule, measuring)                                                     \
    static void name(const coefficients *c, const fo_tensor *tensor, const fo_span *span, \
                     fo_sums *total) {                                                    \
        run_span((fo_pass){rule, measuring}, c, tensor, span, total);                     \
    }
#define X(rule) KERNEL(update_##rule, FO_RULE_##rule, false)
FO_RULES(X)
#undef X
#define X(rule) KERNEL(measure_##rule, FO_RULE_##rule, true)
FO_MEASURES(X)
#undef X

#define X(rule) [FO_RULE_##rule] = update_##rule,
static span_kernel *const update_kernels[FO_RULE_COUNT] = {FO_RULES(X)};
#undef X
#define X(rule) [FO_RULE_##rule] = measure_##rule,
static span_kernel *const measure_kernels[] = {FO_MEASURES(X)};
#undef X

FO_INLINE void run_chunk(const fo_plan *plan, const fo_task *task, int32_t which, int64_t chunk) {
    const fo_pass pass = {task->rule, task->kind == FO_MEASURE};
    const fo_tensor *tensor = &plan->tensors[which];
    const coefficients *c = coefficients_of(plan, &task->segment, which);
    const int64_t begin = chunk * plan->chunk_size;
    const int64_t end =
        begin + plan->chunk_size < tensor->size ? begin + plan->chunk_size : tensor->size;
    if (task->kind == FO_UPDATE) {
        if (!pass_runs(pass, c)) return;
        span_kernel *const kernel = update_kernels[pass.rule];
        if (needs_factors(c, tensor) && needs_one_row(fo_rules[pass.rule])) {
            run_row_chunk((chunk_run){plan, pass, kernel, tensor, PREFETCH_BYTES}, c, begin, end);
        } else {
            run_kernel((chunk_run){plan, pass, kernel, tensor, PREFETCH_BYTES}, c, begin, end);
        }
    } else if (task->kind == FO_MEASURE) {
        const chunk_run run = {plan, pass, measure_kernels[pass.rule], tensor, PREFETCH_BYTES};
        plan->chunk_sums[plan->chunk_starts[which] + chunk] =
            pass_runs(pass, c) ? run_kernel(run, c, begin, end) : sums_zero();
    } else if (needs_factors(c, tensor)) {
        if (task->kind == FO_SUM_SQUARES) sum_squares(plan, c, which, chunk);
        else finish_lines(task, plan, c, which, chunk, 0, 1);
    }
}

static void run_chunks(const fo_plan *plan, const fo_task *task, int64_t begin, int64_t end) {
    const int32_t last = task->segment.first_tensor + task->segment.tensor_count;
    const int64_t size = plan->chunk_size;
    for (int32_t i = find_tensor(plan->cost_starts, &task->segment, begin);
         i < last && plan->cost_starts[i] < end; i++) {
        const int64_t start = plan->cost_starts[i];
        int64_t chunk = begin > start ? (begin - start + size - 1) / size : 0;
        for (; chunk * size < plan->tensors[i].size && start + chunk * size < end; chunk++)
            run_chunk(plan, task, i, chunk);
    }
}

/* Whether `decide` treats the two alike, given equal counters. */
FO_INLINE bool same_kind(const fo_tensor *a, const fo_tensor *b) {
    return a->group == b->group && a->arrays == b->arrays && !a->sparse == !b->sparse &&
           a->format[FO_PARAM] == b->format[FO_PARAM] &&
           a->format[FO_STATE] == b->format[FO_STATE] &&
           a->format[FO_SCALAR] == b->format[FO_SCALAR] && a->form == b->form;
}

FO_INLINE bool same_counts(const counters *a, const counters *b) {
    bool same = true;
    FO_UNROLL
    for (int i = FO_ARRAYS; i < FO_OPERANDS; i++) same &= COUNTER(a, i) == COUNTER(b, i);
    return same;
}

/* Neighbours nearly always stand at the same step, and then share one decision and its powers. */
static void prepare(const fo_plan *plan, const fo_task *task) {
    const fo_segment *segment = &task->segment;
    counters before = {{0}}, after = {{0}};
    coefficients c = {0};
    for (int32_t i = segment->first_tensor; i < segment->first_tensor + segment->tensor_count;
         i++) {
        const fo_tensor *tensor = &plan->tensors[i];
        const counters counts = read_counters(tensor);
        if (i == segment->first_tensor || plan->stages.clip_each_tensor ||
            !same_kind(tensor, tensor - 1) || !same_counts(&counts, &before)) {
            before = after = counts;
            decide(task->rule, &c, plan, tensor, &after);
            if (c.actions & FO_APPLY_RULE) *plan->applies = true;
        }
        commit(task->rule, plan, segment, i, &c, &after);
    }
}

static void conclude(const fo_plan *plan, const fo_task *task) {
    for (int32_t i = 0; i < task->segment.tensor_count; i++) {
        const int32_t tensor = task->segment.first_tensor + i;
        if (task->kind == FO_CARRY) carry_group(task->rule, plan, tensor);
        else conclude_tensor(task->rule, plan, &task->segment, tensor);
    }
}

const fo_cpu_kernels FO_JOIN(FO_JOIN(fo_kernels, FO_ISA), FO_LAYOUT) = {prepare, conclude,
                                                                        run_chunks};
