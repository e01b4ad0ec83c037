/* The host's twin of kernels.cu: the real per-thread code, in loops. */
#include "cuda/factored.h"
#include "cuda/thread.h"
#include "host_grid.h"

static void chunk_block(const fo_plan *plan, const fo_task *task, int64_t block) {
    const fo_pass pass = {task->rule, task->kind == FO_MEASURE};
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
