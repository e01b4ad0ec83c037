/* The host's twin of tables.cu and device.cuh. */
#include "host_grid.h"

#include <stdlib.h>

#include "core/mirror.h"

int64_t fo_host_launches = 0, fo_host_bytes = 0;
int64_t fo_host_edge_blocks = -1;

fo_error run_grid(fo_grid grid, block_function *run, const fo_plan *plan, const fo_task *task) {
    if (grid.blocks < 1) return "invalid configuration argument";
    fo_host_launches++;
    const bool limited =
        fo_host_edge_blocks >= 0 && (task->kind == FO_MEASURE || task->kind == FO_UPDATE);
    /* A step that is a prime above any block count visits each block once. */
    const __int128 prime = 2305843009213693951;
    for (int64_t turn = 0; turn < grid.blocks; turn++) {
        const int64_t block = (int64_t)((turn + fo_host_launches) * prime % grid.blocks);
        if (!limited || block < fo_host_edge_blocks || block >= grid.blocks - fo_host_edge_blocks)
            run(plan, task, block);
    }
    return NULL;
}

fo_error fo_launch_upload(fo_grid grid, fo_packet *to, const fo_packet *from, int32_t packets,
                          int32_t table_bytes) {
    if (table_bytes + 2 * sizeof(void *) > 32764 ||
        packets * sizeof(fo_packet) > (size_t)table_bytes)
        return "kernel arguments too long";
    fo_host_launches++;
    fo_packet *table = malloc((size_t)table_bytes);
    memcpy(table, from, packets * sizeof(fo_packet));
    for (int64_t block = 0; block < grid.blocks; block++)
        for (int thread = 0; thread < FO_BLOCK_THREADS; thread++)
            upload_thread(to, table, packets, block, thread);
    free(table);
    return NULL;
}

fo_error fo_launch_mirror(fo_grid grid, const fo_mirror *work) {
    if (grid.blocks < 1) return "invalid configuration argument";
    fo_host_launches++;
    for (int64_t block = grid.blocks - 1; block >= 0; block--)
        for (int thread = 0; thread < FO_BLOCK_THREADS; thread++)
            mirror_tile(work, block, thread, FO_BLOCK_THREADS);
    return NULL;
}

static void sum_block(const fo_plan *plan, const fo_task *task, int64_t block) {
    fo_sums total = sums_zero();
    for (int thread = 0; thread < FO_BLOCK_THREADS; thread++)
        sums_add(&total, gather_sums(plan, task->kind, (int32_t)block, thread, FO_BLOCK_THREADS));
    store_sums(plan, task->kind, (int32_t)block, total);
}

fo_error fo_launch_sum(fo_grid grid, const fo_plan *plan, const fo_task *task) {
    return run_grid(grid, sum_block, plan, task);
}
