/* One CUDA thread's work, in plain C. Compiled once for each layout. */
#pragma once

#include "core/elements.h"
#include "core/prepare.h"
#include "cuda/launch.h"

/* Elements that a thread handles at once: one packet of the narrowest format in the layout. */
enum { WIDTH = FO_DOUBLE ? 2 : FO_THIS_LAYOUT == FO_LAYOUT_f32 ? 4 : 8 };
enum { MOST_PACKETS = FO_THIS_LAYOUT == FO_LAYOUT_mixed ? 2 : 1 };

/* WIDTH elements of one array, as stored. Every index is a constant, so it lives in registers. */
typedef struct {
    fo_packet packet[MOST_PACKETS];
} bundle;

#ifdef __CUDACC__
/* Addresses come from a table, so nvcc must be told that they are global and move as one piece. */
FO_INLINE fo_packet load_packet(const char *from) {
    __builtin_assume(__isGlobal(from));
    const uint4 x = *(const uint4 *)from;
    const fo_packet packet = {{x.x, x.y, x.z, x.w}};
    return packet;
}

FO_INLINE void store_packet(char *to, fo_packet x) {
    __stwb((uint4 *)to, make_uint4(x.word[0], x.word[1], x.word[2], x.word[3]));
}
#else
FO_INLINE fo_packet load_packet(const char *from) { return *(const fo_packet *)from; }
FO_INLINE void store_packet(char *to, fo_packet x) { *(fo_packet *)to = x; }
#endif

FO_INLINE bundle load_bundle(const void *data, int format, int64_t index) {
    const char *from = (const char *)data + index * format_bytes(format);
    bundle stored = {{{{0}}}};
    stored.packet[0] = load_packet(from);
    if (MOST_PACKETS == 2 && format == FO_F32)
        stored.packet[MOST_PACKETS - 1] = load_packet(from + sizeof(fo_packet));
    return stored;
}

FO_INLINE void store_bundle(void *data, int format, int64_t index, const bundle *stored) {
    char *to = (char *)data + index * format_bytes(format);
    store_packet(to, stored->packet[0]);
    if (MOST_PACKETS == 2 && format == FO_F32)
        store_packet(to + sizeof(fo_packet), stored->packet[MOST_PACKETS - 1]);
}

/* Formats are told apart once for each bundle, not for each element. */
FO_INLINE void unpack(const bundle *stored, int format, vec *lanes) {
    if (format_bytes(format) == sizeof(vec)) {
        memcpy(lanes, stored, sizeof(bundle));
        return;
    }
#if !FO_DOUBLE
    FO_UNROLL
    for (int known = FO_BF16; known <= FO_F16; known++) {
        if (format != known) continue;
        FO_UNROLL
        for (int lane = 0; lane < WIDTH; lane++)
            lanes[lane] = decode_half(
                known, (vec_halves)(stored->packet[0].word[lane / 2] >> (lane % 2 * 16)));
    }
#endif
}

FO_INLINE bundle pack(int rule, const coefficients *c, int array, int format, int64_t index,
                      const vec *lanes) {
    bundle stored = {{{{0}}}};
    if (format_bytes(format) == sizeof(vec)) {
        memcpy(&stored, lanes, sizeof(bundle));
        return stored;
    }
#if !FO_DOUBLE
    FO_UNROLL
    for (int known = FO_BF16; known <= FO_F16; known++) {
        if (format != known) continue;
        FO_UNROLL
        for (int lane = 0; lane < WIDTH; lane++)
            stored.packet[0].word[lane / 2] |=
                (uint32_t)encode_array(rule, c, array, known, lanes[lane],
                                       noise_phase(index + lane))
                << (lane % 2 * 16);
    }
#endif
    return stored;
}

/* All loads are issued before any arithmetic waits for one. */
FO_INLINE void run_bundles(fo_pass pass, const coefficients *c, const fo_tensor *tensor,
                           int64_t index, vec_sums *sums) {
    bundle stored[FO_ARRAYS] = {{{{{0}}}}};
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++)
        if (pass_reads(pass, c, array))
            stored[array] =
                load_bundle(tensor->data[array], format_of(tensor->format, array), index);
    vec lanes[FO_ARRAYS][WIDTH] = {{0}};
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++)
        if (pass_knows(pass, array))
            unpack(&stored[array], format_of(tensor->format, array), lanes[array]);
    FO_UNROLL
    for (int lane = 0; lane < WIDTH; lane++) {
        vec values[FO_ARRAYS];
        FO_UNROLL
        for (int array = 0; array < FO_ARRAYS; array++) values[array] = lanes[array][lane];
        run_pipeline(pass, c, format_of(tensor->format, FO_PARAM), values, sums);
        FO_UNROLL
        for (int array = 0; array < FO_ARRAYS; array++) lanes[array][lane] = values[array];
    }
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++) {
        if (!pass_writes(pass, c, array)) continue;
        const int format = format_of(tensor->format, array);
        const bundle packed = pack(pass.rule, c, array, format, index, lanes[array]);
        store_bundle(tensor->data[array], format, index, &packed);
    }
}

/* For tails, and for tensors that are strided or not aligned to a packet. */
FO_INLINE void run_element(fo_pass pass, const coefficients *c, const fo_plan *plan,
                           const fo_tensor *tensor, int64_t index, vec_sums *sums) {
    int64_t offsets[FO_ARRAYS];
    vec values[FO_ARRAYS];
    find_offsets(plan, tensor, index, offsets);
    load_elements(pass, c, tensor, offsets, values);
    run_pipeline(pass, c, format_of(tensor->format, FO_PARAM), values, sums);
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++)
        if (pass_writes(pass, c, array))
            store_element(pass.rule, c, array, tensor->data[array],
                          format_of(tensor->format, array), offsets[array], index, values[array]);
}

FO_INLINE bool moves_in_packets(fo_pass pass, const fo_tensor *tensor) {
    uintptr_t addresses = 0;
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++)
        if (pass_knows(pass, array)) addresses |= (uintptr_t)tensor->data[array];
    return !tensor->strided && addresses % sizeof(fo_packet) == 0;
}

/* FO_MEASURE and FO_UPDATE: a block takes a chunk. Returns this thread's share of its sums. */
FO_INLINE fo_sums chunk_thread(fo_pass pass, const fo_plan *plan, const fo_segment *segment,
                               int64_t block, int thread) {
    const int64_t chunk = segment->first_chunk + block;
    const int32_t which = find_tensor(plan->chunk_starts, segment, chunk);
    /* Copies, so that stores to the arrays do not force them to be read again. */
    const coefficients c = *coefficients_of(plan, segment, which);
    const fo_tensor tensor = plan->tensors[which];
    if (!pass_runs(pass, &c)) return sums_zero();

    const int64_t begin = (chunk - plan->chunk_starts[which]) * plan->chunk_size;
    const int32_t count =
        tensor.size - begin < plan->chunk_size ? (int32_t)(tensor.size - begin) : plan->chunk_size;
    const int32_t packed = moves_in_packets(pass, &tensor) ? count / WIDTH * WIDTH : 0;
    vec_sums sums = vec_sums_zero();
    FO_NO_UNROLL
    for (int32_t i = thread * WIDTH; i < packed; i += FO_BLOCK_THREADS * WIDTH)
        run_bundles(pass, &c, &tensor, begin + i, &sums);
    /* Sums take the same elements on the same threads whether they come in packets or not. */
    const int32_t run = pass.measuring && !tensor.data[FO_ROW_MEANS] ? WIDTH : 1,
                  turn = FO_BLOCK_THREADS * run;
    FO_NO_UNROLL
    for (int32_t first = packed / turn * turn + thread * run; first < count; first += turn) {
        FO_NO_UNROLL
        for (int32_t i = first; i >= packed && i < first + run && i < count; i++)
            run_element(pass, &c, plan, &tensor, begin + i, &sums);
    }
    return vec_sums_total(sums);
}

/* FO_PREPARE and FO_CONCLUDE: a thread takes a tensor. */
FO_INLINE void tensor_thread(const fo_plan *plan, const fo_task *task, int64_t block, int thread) {
    const int64_t index = block * FO_BLOCK_THREADS + thread;
    if (index >= task->segment.tensor_count) return;
    const int32_t tensor = task->segment.first_tensor + (int32_t)index;
    if (task->kind == FO_PREPARE) prepare_tensor(task->rule, plan, &task->segment, tensor);
    else conclude_tensor(task->rule, plan, &task->segment, tensor);
}
