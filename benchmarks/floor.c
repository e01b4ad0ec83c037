/* The memory floor on a CPU: moves the bytes of a step, and computes next to nothing. */
#include <omp.h>
#include <stdbool.h>
#include <stdint.h>

/* A vector wider than the CPU's own would be moved through the stack. */
#if defined(__AVX512F__)
enum { PART_BYTES = 64 };
#elif defined(__AVX__)
enum { PART_BYTES = 32 };
#else
enum { PART_BYTES = 16 };
#endif
enum { PARTS = 64 / PART_BYTES };

typedef uint64_t part __attribute__((vector_size(PART_BYTES)));
typedef part line[PARTS];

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
        part all = {0};
#pragma omp for schedule(runtime)
        for (int64_t i = 0; i < lines; i++) {
            for (int array = 0; array < read; array++) {
                __builtin_prefetch(&arrays[array][i + PREFETCH_LINES]);
                for (int k = 0; k < PARTS; k++) all += arrays[array][i][k];
            }
            for (int array = 0; array < written; array++)
                for (int k = 0; k < PARTS; k++) arrays[array][i][k] = all;
        }
        for (int word = 0; word < PART_BYTES / 8; word++) seen ^= all[word];
    }
    return seen;
}
