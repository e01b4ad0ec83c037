/* The CUDA back end's host side: turns uploads and tasks into launches.
 *
 * Tables travel as kernel arguments, which a CUDA graph records by value. A copy from host memory
 * would be replayed from an address that is long gone. */
#include "cuda/launch.h"

static int32_t chunk_size(int64_t total_elements) {
    int32_t size = FO_MIN_CHUNK;
    while (size < FO_MAX_CHUNK && total_elements / size > FO_ENOUGH_BLOCKS) size *= 2;
    return size;
}

static fo_error upload(const fo_runtime *runtime, fo_upload tables) {
    const size_t total = tables.bytes / sizeof(fo_packet),
                 most = FO_LONG_TABLE_BYTES / sizeof(fo_packet);
    for (size_t done = 0; done < total; done += most) {
        const int32_t packets = (int32_t)(total - done < most ? total - done : most);
        const bool is_short = (size_t)packets * sizeof(fo_packet) <= FO_SHORT_TABLE_BYTES;
        const fo_grid grid = {runtime->cuda_stream, blocks_for(packets)};
        const fo_error error = fo_launch_upload(
            grid, (fo_packet *)tables.to + done, (const fo_packet *)tables.from + done, packets,
            is_short ? FO_SHORT_TABLE_BYTES : FO_LONG_TABLE_BYTES);
        if (error) return error;
    }
    return NULL;
}

static int64_t blocks_in(const fo_task *task) {
    switch (task->kind) {
    case FO_PREPARE:
    case FO_CARRY:
    case FO_CONCLUDE: return blocks_for(task->segment.tensor_count);
    case FO_SUM_TENSORS: return task->segment.tensor_count;
    case FO_SUM_JOB: return 1;
    case FO_SUM_ENTRIES: return blocks_for(task->entry_elements);
    default: return task->segment.chunk_count;
    }
}

static fo_error run(const fo_runtime *runtime, const fo_plan *plan, const fo_task *given) {
#define X(layout, unused) fo_launch_##layout,
    static fo_error (*const launchers[])(fo_grid, const fo_plan *,
                                         const fo_task *) = {FO_LAYOUTS(X, )};
#undef X
    fo_task task = *given;
    const fo_grid grid = {runtime->cuda_stream, blocks_in(&task)};
    if (grid.blocks > INT32_MAX) return "too many elements for one CUDA launch";
    /* A small step costs what its launches do. A block that prepares alone brings its tables. */
    const bool can_bring = task.kind == FO_PREPARE || task.kind == FO_CARRY;
    if (!can_bring || grid.blocks > 1 || task.upload.bytes > FO_SHORT_TABLE_BYTES) {
        const fo_error error = upload(runtime, task.upload);
        if (error) return error;
        task.upload.bytes = 0;
    }
    const bool sum = task.kind == FO_SUM_TENSORS || task.kind == FO_SUM_JOB;
    return (sum ? fo_launch_sum : launchers[task.segment.layout])(grid, plan, &task);
}

static fo_error mirror(const fo_runtime *runtime, const fo_mirror *work) {
    if (work->tiles > INT32_MAX) return "too many elements for one CUDA launch";
    return fo_launch_mirror((fo_grid){runtime->cuda_stream, work->tiles}, work);
}

const fo_backend fo_cuda_backend = {.chunk_size = chunk_size,
                                    .has_own_memory = true,
                                    .sums_entries_first = true,
                                    .loads_factors = true,
                                    .run = run,
                                    .mirror = mirror,
                                    .strip_rows = FO_STRIP_ROWS,
                                    .batch_elements = FO_BATCH_ELEMENTS};
