/* Strided arrays reach the kernels through tiles on the stack, so they need no dense copy. */
#include "cpu/kernels.h"

enum { LONG_RUN = 16 };

/* `bytes` and `gathering` are constants in each copy of this. */
FO_INLINE void copy_run(char *tile, char *array, int64_t stride, int64_t count, int bytes,
                        bool gathering) {
    if (stride == 1 && count >= LONG_RUN) {
        memcpy(gathering ? tile : array, gathering ? array : tile, (size_t)(count * bytes));
        return;
    }
    if (stride == 0 && gathering && count >= LONG_RUN) {
        /* The C library's copy uses the widest vectors that the CPU has. */
        for (int64_t i = 0; i < LONG_RUN; i++) memcpy(tile + i * bytes, array, (size_t)bytes);
        for (int64_t done = LONG_RUN; done < count; done *= 2)
            memcpy(tile + done * bytes, tile,
                   (size_t)((2 * done < count ? done : count - done) * bytes));
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        char *dense = tile + i * bytes, *strided = array + i * stride * bytes;
        memcpy(gathering ? dense : strided, gathering ? strided : dense, (size_t)bytes);
    }
}

FO_INLINE void copy_tile(const fo_plan *plan, const fo_tensor *tensor, int array, int64_t index,
                         int64_t count, char *tile, int bytes, bool gathering) {
    const fo_axis *axes = plan->axes + tensor->first_axis;
    int64_t position[UINT8_MAX + 1];
    int64_t offset = 0;
    position[0] = 0;
    for (int axis = 0; axis < tensor->axis_count; axis++) {
        position[axis] = index % axes[axis].size;
        index /= axes[axis].size;
        offset += position[axis] * axes[axis].stride[array];
    }
    while (count > 0) {
        const int64_t rest = axes[0].size - position[0], run = rest < count ? rest : count;
        copy_run(tile, (char *)tensor->data[array] + offset * bytes, axes[0].stride[array], run,
                 bytes, gathering);
        tile += run * bytes;
        count -= run;
        offset -= position[0] * axes[0].stride[array];
        position[0] = 0;
        for (int axis = 1; axis < tensor->axis_count; axis++) {
            offset += axes[axis].stride[array];
            if (++position[axis] < axes[axis].size) break;
            offset -= axes[axis].size * axes[axis].stride[array];
            position[axis] = 0;
        }
    }
}

FO_INLINE void copy_any_tile(const fo_plan *plan, const fo_tensor *tensor, int array, int64_t index,
                             int64_t count, char *tile, bool gathering) {
    switch (format_bytes(tensor->format[array])) {
    case 2: copy_tile(plan, tensor, array, index, count, tile, 2, gathering); break;
    case 4: copy_tile(plan, tensor, array, index, count, tile, 4, gathering); break;
    default: copy_tile(plan, tensor, array, index, count, tile, 8, gathering); break;
    }
}

void fo_gather(const fo_plan *plan, const fo_tensor *tensor, int array, int64_t index,
               int64_t count, char *tile) {
    copy_any_tile(plan, tensor, array, index, count, tile, true);
}

void fo_scatter(const fo_plan *plan, const fo_tensor *tensor, int array, int64_t index,
                int64_t count, char *tile) {
    copy_any_tile(plan, tensor, array, index, count, tile, false);
}
