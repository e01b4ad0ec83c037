/* Launches thread.h. Compiled once for each layout. */
#include "cuda/device.cuh"
#include "cuda/factored.h"
#include "cuda/thread.h"

namespace FO_JOIN(fo, FO_LAYOUT) {

/* Caps registers at 168, 128 or 96 a thread: the fewest with which none of its kernels spills. */
constexpr int RESIDENT_BLOCKS = !FO_NO_ELEMENT_STAGES                    ? 3
                                : MOST_PACKETS == 2 || FO_MASTER_OR_INT8 ? 4
                                                                         : 5;

#define X(rule) rule##_state_count,
constexpr int STATE_COUNTS[] = {FO_RULES(X) 0};
#undef X

/* A fourth state does not fit beside master bits, int8 or the stages' arrays. */
template <int rule>
constexpr int RESIDENT_CHUNKS =
    FO_MASTER_OR_INT8 && STATE_COUNTS[rule] > 3 ? RESIDENT_BLOCKS - 1 : RESIDENT_BLOCKS;

template <int rule, bool measuring>
__global__ __launch_bounds__(FO_BLOCK_THREADS, RESIDENT_CHUNKS<rule>) void chunk_kernel(
    const __grid_constant__ fo_plan plan, const __grid_constant__ fo_segment segment) {
    const fo_sums share = chunk_thread({rule, measuring}, &plan, &segment, blockIdx.x, threadIdx.x);
    if constexpr (measuring) {
        const fo_sums total = block_total(share);
        if (threadIdx.x == 0) plan.chunk_sums[segment.first_chunk + blockIdx.x] = total;
    }
}

using short_table = table<FO_SHORT_TABLE_BYTES>;

__global__ __launch_bounds__(FO_BLOCK_THREADS,
                             1) void tensor_kernel(const __grid_constant__ fo_plan plan,
                                                   const __grid_constant__ fo_task task,
                                                   const __grid_constant__ short_table tables) {
    bring_tables(&task, tables.packet, threadIdx.x);
    __syncthreads();
    tensor_thread(&plan, &task, blockIdx.x, threadIdx.x);
}

__global__ __launch_bounds__(FO_BLOCK_THREADS, RESIDENT_BLOCKS) void factor_kernel(
    const __grid_constant__ fo_plan plan, const __grid_constant__ fo_task task) {
    factor_thread(&plan, &task, blockIdx.x, threadIdx.x);
}

#if !FO_NO_ELEMENT_STAGES
__global__ __launch_bounds__(FO_BLOCK_THREADS,
                             4) void entry_kernel(const __grid_constant__ fo_plan plan,
                                                  const __grid_constant__ fo_task task) {
    entry_thread(&plan, &task, blockIdx.x, threadIdx.x);
}
#endif

}

fo_error FO_JOIN(fo_launch, FO_LAYOUT)(fo_grid grid, const fo_plan *plan, const fo_task *task) {
    using namespace FO_JOIN(fo, FO_LAYOUT);
#define UPDATE(name)                                             \
    if (task->kind == FO_UPDATE && task->rule == FO_RULE_##name) \
        return launch(chunk_kernel<FO_RULE_##name, false>, grid, *plan, task->segment);
#define MEASURE(name)                                             \
    if (task->kind == FO_MEASURE && task->rule == FO_RULE_##name) \
        return launch(chunk_kernel<FO_RULE_##name, true>, grid, *plan, task->segment);
    FO_RULES(UPDATE)
    FO_MEASURES(MEASURE)
#if !FO_NO_ELEMENT_STAGES
    if (task->kind == FO_SUM_ENTRIES) return launch(entry_kernel, grid, *plan, *task);
#endif
    if (FO_BIT(task->kind) & FO_FACTORING_TASKS) return launch(factor_kernel, grid, *plan, *task);
    return launch(tensor_kernel, grid, *plan, *task,
                  short_table(task->upload.from, task->upload.bytes));
}
