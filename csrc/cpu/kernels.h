/* What the CPU back end needs from each compilation of kernels.c. */
#pragma once

#include "core/plan.h"

/* Consecutive elements of one tensor, dense in every array. */
typedef struct {
    char *data[FO_ARRAYS]; /* of the first element */
    fo_scales scales;      /* likewise */
    int64_t index;         /* of the first element in its tensor */
    int64_t count;
    int64_t prefetch_bytes;
} fo_span;

/* Does a chunk task's work on tensors and chunks whose cost starts in [begin, end). */
typedef void fo_chunk_runner(const fo_plan *plan, const fo_task *task, int64_t begin, int64_t end);

typedef struct {
    void (*prepare)(const fo_plan *plan, const fo_task *task);
    void (*conclude)(const fo_plan *plan, const fo_task *task);
    fo_chunk_runner *run_chunks;
} fo_cpu_kernels;

/* Lanes add up no more than a tile in their own precision. Strided arrays are copied by tiles. */
enum { FO_TILE = 1024 };

/* Copies `count` elements, from `index` on, between a strided array and a dense tile. */
void fo_gather(const fo_plan *plan, const fo_tensor *tensor, int array, int64_t index,
               int64_t count, char *tile);
void fo_scatter(const fo_plan *plan, const fo_tensor *tensor, int array, int64_t index,
                int64_t count, char *tile);
