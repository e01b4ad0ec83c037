/* All that only a GPU can run: the launch itself and the sum over a block. */
#pragma once

#include <cub/block/block_reduce.cuh>

#include "cuda/launch.h"

template <int bytes> struct table {
    table(const void *from, size_t used) { memcpy(packet, from, used); }

    fo_packet packet[bytes / sizeof(fo_packet)];
};

static fo_error error_of(cudaError_t status) {
    return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

template <typename... Parameters, typename... Arguments>
static fo_error launch(void (*kernel)(Parameters...), fo_grid grid, const Arguments &...arguments) {
    kernel<<<static_cast<unsigned>(grid.blocks), FO_BLOCK_THREADS, 0,
             static_cast<cudaStream_t>(grid.stream)>>>(arguments...);
    return error_of(cudaGetLastError());
}

/* Every thread of the block must call this. Thread 0 gets the total, added in a fixed order. */
FO_INLINE fo_sums block_total(fo_sums share) {
    using Reduce = cub::BlockReduce<fo_sums, FO_BLOCK_THREADS>;
    __shared__ Reduce::TempStorage storage;
    return Reduce(storage).Reduce(share, [](fo_sums total, fo_sums part) {
        sums_add(&total, part);
        return total;
    });
}
