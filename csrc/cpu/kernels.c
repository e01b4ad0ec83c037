/* The CPU kernels. Compiled once for each instruction set (FO_ISA) and layout (FO_LAYOUT). */
#include "core/prepare.h"
#include "cpu/loop.h"

typedef void span_kernel(const coefficients *c, const fo_tensor *tensor, const fo_span *span,
                         fo_sums *total);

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

FO_INLINE fo_span span_of(const fo_tensor *tensor, int64_t begin, int64_t end) {
    fo_span span = {.index = begin, .count = end - begin};
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++)
        if (tensor->data[array])
            span.data[array] = (char *)tensor->data[array] +
                               begin * format_bytes(format_of(tensor->format, array));
    return span;
}

static fo_sums run_tiles(const fo_plan *plan, fo_pass pass, const coefficients *c,
                         const fo_tensor *tensor, int64_t begin, int64_t end) {
    span_kernel *const kernel = (pass.measuring ? measure_kernels : update_kernels)[pass.rule];
    _Alignas(64) char tiles[FO_ARRAYS][FO_TILE * sizeof(real)];
    fo_sums total = sums_zero();
    for (int64_t index = begin; index < end; index += FO_TILE) {
        fo_span span = span_of(tensor, index, index + FO_TILE < end ? index + FO_TILE : end);
        for (int array = 0; tensor->strided >> array; array++) {
            if (!(tensor->strided & FO_BIT(array))) continue;
            span.data[array] = tiles[array];
            if (pass_reads(pass, c, array))
                fo_gather(plan, tensor, array, index, span.count, tiles[array]);
        }
        kernel(c, tensor, &span, &total);
        for (int array = 0; tensor->strided >> array; array++)
            if ((tensor->strided & FO_BIT(array)) && pass_writes(pass, c, array))
                fo_scatter(plan, tensor, array, index, span.count, tiles[array]);
    }
    return total;
}

static void run_chunks(const fo_plan *plan, const fo_task *task, int64_t begin, int64_t end) {
    const fo_segment *segment = &task->segment;
    const fo_pass pass = {task->rule, task->kind == FO_MEASURE};
    const int32_t last = segment->first_tensor + segment->tensor_count;
    const int64_t size = plan->chunk_size;
    for (int32_t i = find_tensor(plan->cost_starts, segment, begin);
         i < last && plan->cost_starts[i] < end; i++) {
        const fo_tensor *tensor = &plan->tensors[i];
        const coefficients *c = coefficients_of(plan, segment, i);
        const int64_t start = plan->cost_starts[i];
        int64_t chunk = begin > start ? (begin - start + size - 1) / size : 0;
        for (; chunk * size < tensor->size && start + chunk * size < end; chunk++) {
            const int64_t from = chunk * size,
                          to = from + size < tensor->size ? from + size : tensor->size;
            if (pass.measuring) {
                plan->chunk_sums[plan->chunk_starts[i] + chunk] =
                    pass_runs(pass, c) ? run_tiles(plan, pass, c, tensor, from, to) : sums_zero();
            } else if (!pass_runs(pass, c)) {
                break;
            } else if (tensor->strided) {
                run_tiles(plan, pass, c, tensor, from, to);
            } else {
                const fo_span span = span_of(tensor, from, to);
                update_kernels[pass.rule](c, tensor, &span, NULL);
            }
        }
    }
}

/* Whether `decide` treats the two alike, given equal counters. */
FO_INLINE bool same_kind(const fo_tensor *a, const fo_tensor *b) {
    return a->group == b->group && a->arrays == b->arrays &&
           a->format[FO_SCALAR] == b->format[FO_SCALAR];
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
        if (i == segment->first_tensor || !same_kind(tensor, tensor - 1) ||
            !same_counts(&counts, &before)) {
            before = after = counts;
            decide(task->rule, &c, plan, tensor, &after);
        }
        commit(task->rule, plan, segment, i, &c, &after);
    }
}

static void conclude(const fo_plan *plan, const fo_task *task) {
    for (int32_t i = 0; i < task->segment.tensor_count; i++)
        conclude_tensor(task->rule, plan, &task->segment, task->segment.first_tensor + i);
}

const fo_cpu_kernels FO_JOIN(FO_JOIN(fo_kernels, FO_ISA), FO_LAYOUT) = {prepare, conclude,
                                                                        run_chunks};
