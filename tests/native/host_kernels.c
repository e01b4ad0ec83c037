/* The host's twin of kernels.cu: the real per-thread code, in loops. */
#include "cuda/factored.h"
#include "cuda/thread.h"
#include "host_grid.h"

static void count_bytes(fo_pass pass, const fo_plan *plan, const fo_segment *segment) {
    for (int32_t i = segment->first_tensor; i < segment->first_tensor + segment->tensor_count;
         i++) {
        const coefficients *c = coefficients_of(plan, segment, i);
        const fo_tensor *tensor = &plan->tensors[i];
        for (int array = 0; array < FO_ARRAYS && pass_runs(pass, c); array++)
            fo_host_bytes += tensor->size * format_bytes(tensor->format[array]) *
                             (pass_reads(pass, c, array) + pass_writes(pass, c, array));
    }
}

/* Every other block moves its arrays as if they were offloaded, which must change no bit. */
static void chunk_block(const fo_plan *given, const fo_task *task, int64_t block) {
    fo_plan copy = *given, *plan = &copy;
    copy.offloads = block % 2;
    const fo_pass pass = {task->rule, task->kind == FO_MEASURE};
    if (block == 0) count_bytes(pass, plan, &task->segment);
    fo_sums total = sums_zero();
    for (int thread = FO_BLOCK_THREADS - 1; thread >= 0; thread--)
        sums_add(&total, chunk_thread(pass, plan, &task->segment, block, thread));
    if (pass.measuring) plan->chunk_sums[task->segment.first_chunk + block] = total;
}

static void tensor_block(const fo_plan *plan, const fo_task *task, int64_t block) {
    for (int thread = 0; thread < FO_BLOCK_THREADS; thread++)
        bring_tables(task, task->upload.from, thread);
    for (int thread = 0; thread < FO_BLOCK_THREADS; thread++)
        tensor_thread(plan, task, block, thread);
}

static void factor_block(const fo_plan *plan, const fo_task *task, int64_t block) {
    for (int thread = 0; thread < FO_BLOCK_THREADS; thread++)
        factor_thread(plan, task, block, thread);
}

static void entry_block(const fo_plan *plan, const fo_task *task, int64_t block) {
    for (int thread = 0; thread < FO_BLOCK_THREADS; thread++)
        entry_thread(plan, task, block, thread);
}

fo_error FO_JOIN(fo_launch, FO_LAYOUT)(fo_grid grid, const fo_plan *plan, const fo_task *task) {
    if (task->kind == FO_SUM_ENTRIES) return run_grid(grid, entry_block, plan, task);
    if (FO_BIT(task->kind) & FO_FACTORING_TASKS) return run_grid(grid, factor_block, plan, task);
    const bool per_chunk = FO_BIT(task->kind) & FO_CHUNK_TASKS;
    return run_grid(grid, per_chunk ? chunk_block : tensor_block, plan, task);
}
