/* Sorts a sparse gradient's entries by row, in half the launches that ATen's ops need for it. */
#pragma once

#include "fused_optim/job.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    void *stream;
    int64_t dims, count;    /* both positive */
    const int64_t *sizes;   /* of each dimension, in host memory */
    const int64_t *indices; /* dims x count; one out of range is a device-side assertion */
    int64_t *memory;        /* receives fo_sparse's `rows`, then its `order` */
} fo_sort;

/* How many int64_t `memory` must hold. */
fo_error fo_cuda_sort_size(const fo_sort *sort, int64_t *size);
fo_error fo_cuda_sort(const fo_sort *sort);

#ifdef __cplusplus
}
#endif
