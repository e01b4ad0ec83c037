/* The CPU back end: picks an instruction set at run time, and shares tasks among threads. */
#include <stdatomic.h>

#include "core/mirror.h"
#include "cpu/kernels.h"

#ifdef __x86_64__
#define ISAS(X) X(avx512) X(avx2) X(portable)

static bool supports_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c");
}

static bool supports_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#elif defined(__aarch64__)
#define ISAS(X) X(neon) X(portable)

static bool supports_neon(void) { return true; }
#else
#define ISAS(X) X(portable)
#endif

static bool supports_portable(void) { return true; }

/* Chunks are the same for any thread count, so sums are too. Less than a grain of work is done
 * before a second thread would wake. */
enum { CHUNK_SIZE = 16384, GRAIN = 32768 };
/* Moving a tensor's table entries to another core takes as long as updating this many elements. */
enum { HANDOVER_COST = 512 };

static int32_t chunk_size(int64_t total_elements) { return CHUNK_SIZE; }

/* Short work is split evenly, which keeps it in the same caches from step to step. Long work is
 * claimed piece by piece, so that a slow or interrupted core does not hold up the rest. */
enum { LONG_WORK = 1 << 23, PIECE = 1 << 18 };

typedef struct {
    const fo_plan *plan;
    const fo_task *task;
    fo_chunk_runner *run_chunks;
    int64_t first, end; /* in cost */
    _Atomic int64_t next;
} shared_task;

static void run_share(void *context, int64_t begin, int64_t end) {
    shared_task *shared = context;
    if (shared->end - shared->first < LONG_WORK) {
        shared->run_chunks(shared->plan, shared->task, shared->first + begin, shared->first + end);
        return;
    }
    while ((begin = atomic_fetch_add(&shared->next, PIECE)) < shared->end)
        shared->run_chunks(shared->plan, shared->task, begin, begin + PIECE);
}

static fo_error run(const fo_cpu_kernels *kernels, const fo_runtime *runtime, const fo_plan *plan,
                    const fo_task *task) {
    const fo_segment *segment = &task->segment;
    switch (task->kind) {
    case FO_PREPARE: kernels->prepare(plan, task); break;
    case FO_CARRY:
    case FO_CONCLUDE: kernels->conclude(plan, task); break;
    case FO_SUM_TENSORS:
    case FO_SUM_JOB:
        for (int32_t i = 0; i < (task->kind == FO_SUM_JOB ? 1 : plan->tensor_count); i++)
            store_sums(plan, task->kind, i, gather_sums(plan, task->kind, i, 0, 1));
        break;
    default: {
        const int64_t *starts = plan->cost_starts + segment->first_tensor;
        shared_task shared = {
            plan, task, kernels->run_chunks, starts[0], starts[segment->tensor_count], starts[0]};
        const int64_t cost = shared.end - shared.first;
        const bool worth_sharing = cost > (int64_t)segment->tensor_count * HANDOVER_COST;
        runtime->parallel_for(cost, worth_sharing ? GRAIN : cost, run_share, &shared);
        break;
    }
    }
    return NULL;
}

static void mirror_tiles(void *work, int64_t begin, int64_t end) {
    const fo_mirror local = *(const fo_mirror *)work;
    /* Scattered, since only the tiles above the diagonal have work. */
    for (int64_t i = begin; i < end; i++)
        mirror_tile(&local, i < local.tiles / 2 ? 2 * i + 1 : 2 * (i - local.tiles / 2), 0, 1);
}

static fo_error mirror(const fo_runtime *runtime, const fo_mirror *work) {
    runtime->parallel_for(work->tiles, 64, mirror_tiles, (void *)work);
    return NULL;
}

/* Products gain from a batch that stays in the cache. */
enum { STRIP_ROWS = 192, BATCH_ELEMENTS = 1 << 19 };

#define DECLARE(layout, isa) extern const fo_cpu_kernels fo_kernels_##isa##_##layout;
#define ADDRESS(layout, isa) &fo_kernels_##isa##_##layout,
#define X(isa)                                                                     \
    FO_LAYOUTS(DECLARE, isa)                                                       \
    static fo_error run_##isa(const fo_runtime *runtime, const fo_plan *plan,      \
                              const fo_task *task) {                               \
        static const fo_cpu_kernels *const kernels[] = {FO_LAYOUTS(ADDRESS, isa)}; \
        return run(kernels[task->segment.layout], runtime, plan, task);            \
    }                                                                              \
    static const fo_backend backend_##isa = {.chunk_size = chunk_size,             \
                                             .updates_by_rows = true,              \
                                             .run = run_##isa,                     \
                                             .mirror = mirror,                     \
                                             .strip_rows = STRIP_ROWS,             \
                                             .batch_elements = BATCH_ELEMENTS};
ISAS(X)
#undef X

#define X(isa) #isa,
const char *const fo_cpu_isas[] = {ISAS(X) NULL};
#undef X

const fo_backend *fo_cpu_backend(const char *isa) {
#define X(name) \
    if (strcmp(isa, #name) == 0 && supports_##name()) return &backend_##name;
    ISAS(X)
#undef X
    return NULL;
}
