/* The memory floor on a CPU: moves the bytes of a step, and computes next to nothing. */
#include <omp.h>
#include <stdbool.h>
#include <stdint.h>

typedef uint64_t line __attribute__((vector_size(64)));

enum { PREFETCH_LINES = 32, MOST_LINES_PER_CLAIM = 16384 };

/* Reads `read` arrays of 64-byte lines side by side, and writes the first `written` of them. */
uint64_t stream(line *const *arrays, int read, int written, int64_t lines, int threads) {
    uint64_t seen = 0;
    /* The same tuning as the kernels: long work is claimed in pieces, short work split evenly. */
    const bool is_long = lines > 16 * MOST_LINES_PER_CLAIM;
    const int64_t claim = is_long ? MOST_LINES_PER_CLAIM : lines / threads + 1;
    omp_set_schedule(is_long ? omp_sched_dynamic : omp_sched_static, (int)claim);
#pragma omp parallel num_threads(threads) reduction(^ : seen)
    {
        line all = {0};
#pragma omp for schedule(runtime)
        for (int64_t i = 0; i < lines; i++) {
            for (int array = 0; array < read; array++) {
                __builtin_prefetch(&arrays[array][i + PREFETCH_LINES]);
                all += arrays[array][i];
            }
            for (int array = 0; array < written; array++) arrays[array][i] = all;
        }
        for (int word = 0; word < 8; word++) seen ^= all[word];
    }
    return seen;
}
