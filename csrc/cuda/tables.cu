/* Launches the kernels that touch only a job's tables, and so are the same for every layout. */
#include "cuda/device.cuh"

template <int bytes>
__global__ void upload_kernel(const __grid_constant__ table<bytes> from, fo_packet *to,
                              int32_t packets) {
    upload_thread(to, from.packet, packets, blockIdx.x, threadIdx.x);
}

template <int bytes>
static fo_error launch_upload(fo_grid grid, fo_packet *to, const fo_packet *from, int32_t packets) {
    return launch(upload_kernel<bytes>, grid, table<bytes>(from, packets * sizeof(fo_packet)), to,
                  packets);
}

fo_error fo_launch_upload(fo_grid grid, fo_packet *to, const fo_packet *from, int32_t packets,
                          int32_t table_bytes) {
    return (table_bytes == FO_SHORT_TABLE_BYTES
                ? launch_upload<FO_SHORT_TABLE_BYTES>
                : launch_upload<FO_LONG_TABLE_BYTES>)(grid, to, from, packets);
}

__global__ __launch_bounds__(FO_BLOCK_THREADS) void sum_kernel(const __grid_constant__ fo_plan plan,
                                                               fo_task_kind kind) {
    const fo_sums total =
        block_total(gather_sums(&plan, kind, blockIdx.x, threadIdx.x, FO_BLOCK_THREADS));
    if (threadIdx.x == 0) store_sums(&plan, kind, blockIdx.x, total);
}

fo_error fo_launch_sum(fo_grid grid, const fo_plan *plan, const fo_task *task) {
    return launch(sum_kernel, grid, *plan, task->kind);
}
