#undef NDEBUG
#include "cuda/sort.h"

#include <cub/device/device_radix_sort.cuh>

#include "cuda/device.cuh"

/* Folds one more dimension into each entry's row. */
__global__ void index_kernel(const int64_t *indices, int64_t size, int64_t count, bool first,
                             uint64_t *rows, int64_t *order) {
    const int64_t entry = static_cast<int64_t>(blockIdx.x) * FO_BLOCK_THREADS + threadIdx.x;
    if (entry >= count) return;
    const int64_t index = indices[entry];
    assert(index >= 0 && index < size &&
           "fused_optim: a sparse gradient has an index out of range");
    rows[entry] = (first ? 0 : rows[entry] * size) + index;
    order[entry] = entry;
}

/* The memory has four lists: rows and order sorted, then unsorted. CUB's scratch space follows. */
static fo_error sort_pairs(const fo_sort *sort, void *scratch, size_t &bytes) {
    uint64_t rows = 1;
    for (int64_t dim = 0; dim < sort->dims; dim++) rows *= sort->sizes[dim];
    const int bits = 64 - __builtin_clzll((rows - 1) | 1);
    const auto list = [&](int which) {
        return scratch ? sort->memory + which * sort->count : nullptr;
    };
    /* It is stable, so repeats stay in the order given. */
    return error_of(cub::DeviceRadixSort::SortPairs(
        scratch, bytes, reinterpret_cast<const uint64_t *>(list(2)),
        reinterpret_cast<uint64_t *>(list(0)), list(3), list(1), sort->count, 0, bits,
        static_cast<cudaStream_t>(sort->stream)));
}

fo_error fo_cuda_sort_size(const fo_sort *sort, int64_t *size) {
    size_t bytes = 0;
    const fo_error error = sort_pairs(sort, nullptr, bytes);
    *size = 4 * sort->count + static_cast<int64_t>(bytes / sizeof(int64_t)) + 1;
    return error;
}

fo_error fo_cuda_sort(const fo_sort *sort) {
    const int64_t count = sort->count;
    const fo_grid grid = {sort->stream, blocks_for(count)};
    size_t bytes = 0;
    fo_error error = sort_pairs(sort, nullptr, bytes);
    for (int64_t dim = 0; dim < sort->dims && !error; dim++)
        error = launch(index_kernel, grid, sort->indices + dim * count, sort->sizes[dim], count,
                       dim == 0, reinterpret_cast<uint64_t *>(sort->memory + 2 * count),
                       sort->memory + 3 * count);
    return error ? error : sort_pairs(sort, sort->memory + 4 * count, bytes);
}
