/* Launches core/mirror.h: a block takes a tile. */
#include "core/mirror.h"
#include "cuda/device.cuh"

__global__ __launch_bounds__(FO_BLOCK_THREADS,
                             4) void mirror_kernel(const __grid_constant__ fo_mirror work) {
    mirror_tile(&work, blockIdx.x, threadIdx.x, FO_BLOCK_THREADS);
}

fo_error fo_launch_mirror(fo_grid grid, const fo_mirror *work) {
    return launch(mirror_kernel, grid, *work);
}
