/* The line between the launch planner, in C, and whatever runs its launches: the GPU, or in tests
 * a loop over blocks and threads. */
#pragma once

#include "core/plan.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Tests shrink these so that small inputs cross every boundary. */
#ifndef FO_CUDA_LIMITS
enum {
    FO_BLOCK_THREADS = 128,
    FO_MIN_CHUNK = 2048,
    FO_MAX_CHUNK = 16384,
    FO_ENOUGH_BLOCKS = 16384, /* with this many, the last partly filled wave costs little */
    /* Kernel arguments may take 32,764 bytes since CUDA 12.1. Long ones make a launch slower. */
    FO_SHORT_TABLE_BYTES = 2048,
    FO_LONG_TABLE_BYTES = 32736,
    FO_STRIP_ROWS = 512,
    FO_BATCH_ELEMENTS = 1 << 27, /* enough to fill a GPU with products */
};
#else
#include FO_CUDA_LIMITS
#endif

/* The widest access that a thread can make. */
typedef struct __attribute__((aligned(16), may_alias)) {
    uint32_t word[4];
} fo_packet;

typedef struct {
    void *stream;
    int64_t blocks; /* of FO_BLOCK_THREADS threads */
} fo_grid;

static inline int64_t blocks_for(int64_t threads) {
    return (threads + FO_BLOCK_THREADS - 1) / FO_BLOCK_THREADS;
}

/* Passes `packets` packets by value in a table of `table_bytes`, and copies them to `to`. */
fo_error fo_launch_upload(fo_grid grid, fo_packet *to, const fo_packet *from, int32_t packets,
                          int32_t table_bytes);
fo_error fo_launch_mirror(fo_grid grid, const fo_mirror *work);
fo_error fo_launch_sum(fo_grid grid, const fo_plan *plan, const fo_task *task);

#define X(layout, unused) \
    fo_error fo_launch_##layout(fo_grid grid, const fo_plan *plan, const fo_task *task);
FO_LAYOUTS(X, )
#undef X

/* One thread's share of an upload. */
FO_INLINE void upload_thread(fo_packet *to, const fo_packet *table, int32_t packets, int64_t block,
                             int thread) {
    const int64_t index = block * FO_BLOCK_THREADS + thread;
    if (index < packets) to[index] = table[index];
}

/* The same, for tables that come with a task of one block. */
FO_INLINE void bring_tables(const fo_task *task, const fo_packet *table, int thread) {
    const int32_t packets = (int32_t)(task->upload.bytes / sizeof(fo_packet));
    for (int32_t round = 0; round * FO_BLOCK_THREADS < packets; round++)
        upload_thread((fo_packet *)task->upload.to, table, packets, round, thread);
}

#ifdef __cplusplus
}
#endif
