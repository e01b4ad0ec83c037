/* Puts a sparse gradient's entries in the order of their rows, without summing repeats, which keep
 * the order that they were given in. */
#include <inttypes.h>

#include "cuda/sort.h"
#include "step/step.h"

enum { DIGIT_BITS = 11, DIGITS = 1 << DIGIT_BITS };

/* A radix sort over just the bits that a row can have. Each list is rows, then their order. */
static int64_t *sort_on_host(int64_t *from, int64_t *to, int64_t count, int64_t row_count) {
    for (int shift = 0; shift < 63 && (row_count - 1) >> shift > 0; shift += DIGIT_BITS) {
        int64_t starts[DIGITS + 1] = {0};
        for (int64_t i = 0; i < count; i++) starts[(from[i] >> shift) % DIGITS + 1]++;
        for (int digit = 0; digit < DIGITS; digit++) starts[digit + 1] += starts[digit];
        for (int64_t i = 0; i < count; i++) {
            const int64_t place = starts[(from[i] >> shift) % DIGITS]++;
            to[place] = from[i];
            to[count + place] = from[count + i];
        }
        int64_t *const sorted = to;
        to = from;
        from = sorted;
    }
    return from;
}

static const int64_t *rows_on_host(const fo_work *step, int32_t position, const fo_param *param) {
    const fo_entries *entries = param->sparse;
    const int64_t count = entries->count, *sizes = param->view[FO_PARAM].sizes;
    int64_t *rows = SERVICE(step, allocate, param->device, (size_t)count * 4 * sizeof *rows + 16);
    int64_t row_count = 1;
    for (int64_t i = 0; i < count; i++) {
        rows[i] = 0;
        rows[count + i] = i;
    }
    for (int64_t dim = 0; dim < entries->dims; row_count *= sizes[dim++]) {
        for (int64_t i = 0; i < count; i++) {
            const int64_t index = entries->indices[dim * count + i];
            if (index < 0 || index >= sizes[dim])
                REFUSE(step, FO_BAD_TENSOR, position,
                       "the gradient has the index %" PRId64
                       ", which is out of range for dimension %" PRId64 " of size %" PRId64,
                       index, dim, sizes[dim]);
            rows[i] = rows[i] * sizes[dim] + index;
        }
    }
    bool ascending = true;
    for (int64_t i = 1; i < count; i++) ascending &= rows[i - 1] <= rows[i];
    return ascending ? rows : sort_on_host(rows, rows + 2 * count, count, row_count);
}

/* An index out of range is a device-side assertion. */
static const int64_t *rows_on_gpu(const fo_work *step, const fo_param *param) {
    const fo_entries *entries = param->sparse;
    static const int64_t one_row = 1;
    fo_sort sort = {param->device->runtime.cuda_stream, entries->dims ? entries->dims : 1,
                    entries->count, entries->dims ? param->view[FO_PARAM].sizes : &one_row,
                    entries->indices};
    if (sort.count == 0) return NULL;
#ifdef FO_WITH_CUDA
    int64_t size = 0;
    SERVICE(step, enter, param->device);
    fo_check_launch(step, param->device, fo_cuda_sort_size(&sort, &size));
    sort.memory = SERVICE(step, allocate, param->device, (size_t)size * sizeof(int64_t));
    fo_check_launch(step, param->device, fo_cuda_sort(&sort));
#endif
    return sort.memory;
}

fo_sparse fo_sort_entries(const fo_work *step, int32_t position, const fo_param *param) {
    const fo_view *grad = &param->view[FO_GRAD];
    fo_sparse sparse = {.values = grad->data,
                        .rows = param->device->is_host ? rows_on_host(step, position, param)
                                                       : rows_on_gpu(step, param),
                        .count = param->sparse->count,
                        .width = grad->is_complex ? 2 : 1,
                        .format = grad->format};
    sparse.order = sparse.rows ? sparse.rows + sparse.count : NULL;
    for (int64_t dim = param->sparse->dims; dim < grad->dims; dim++)
        sparse.width *= grad->sizes[dim];
    return sparse;
}
