/* One CUDA thread's work, in plain C. Compiled once for each layout. */
#pragma once

#include "core/elements.h"
#include "core/prepare.h"
#include "cuda/packets.h"

/* All loads are issued before any arithmetic waits for one. */
FO_INLINE void run_bundles(fo_pass pass, const coefficients *c, const fo_tensor *tensor,
                           int64_t index, vec_sums *sums) {
    bundle stored[FO_ARRAYS] = {{{{{0}}}}};
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++)
        if (pass_reads(pass, c, array)) {
            if (is_compact(pass, tensor, array))
                stored[array].packet[0] = load_block(tensor->data[array], index);
            else
                stored[array] =
                    load_bundle(tensor->data[array], format_of(tensor->format, array), index);
        }
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++)
        if (is_compact(pass, tensor, array))
            stored[array].packet[0] = expand_block(stored[array].packet[0]);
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
        run_pipeline(pass, c, format_of(tensor->format, FO_PARAM), &values, 1, sums);
        FO_UNROLL
        for (int array = 0; array < FO_ARRAYS; array++) lanes[array][lane] = values[array];
    }
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++) {
        if (!pass_writes(pass, c, array)) continue;
        const int format = format_of(tensor->format, array);
        const bundle packed = pack(pass.rule, c, array, format, index, lanes[array]);
        if (is_compact(pass, tensor, array))
            store_block(c, array, tensor->data[array], index, packed.packet[0]);
        else store_bundle(tensor->data[array], format, index, &packed);
    }
}

/* Drops a packet's first half-word, and appends another. */
FO_INLINE fo_packet shifted_in(fo_packet x, uint32_t half) {
    const fo_packet shifted = {{x.word[0] >> 16 | x.word[1] << 16,
                                x.word[1] >> 16 | x.word[2] << 16,
                                x.word[2] >> 16 | x.word[3] << 16, x.word[3] >> 16 | half << 16}};
    return shifted;
}

/* `blocks` holds, as bf16, the blocks of int8 state that the element is in, with its turn first. */
FO_INLINE void run_element(fo_pass pass, const coefficients *c, const fo_plan *plan,
                           const fo_tensor *tensor, int64_t index, fo_packet *blocks,
                           vec_sums *sums) {
    int64_t offsets[FO_ARRAYS];
    vec values[FO_ARRAYS];
    find_offsets(plan, tensor, index, offsets);
    load_elements(pass, c, plan, tensor, index, offsets, values);
#if !FO_DOUBLE
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++)
        if (is_compact(pass, tensor, array))
            values[array] = vec_from_bf16((vec_halves)blocks[array].word[0]);
#endif
    run_pipeline(pass, c, format_of(tensor->format, FO_PARAM), &values, 1, sums);
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++) {
#if !FO_DOUBLE
        if (is_compact(pass, tensor, array)) {
            blocks[array] =
                shifted_in(blocks[array], encode_array(pass.rule, c, array, FO_BF16, values[array],
                                                       noise_phase(index)));
            continue;
        }
#endif
        if (pass_writes(pass, c, array))
            store_element(pass.rule, c, array, tensor->data[array],
                          format_of(tensor->format, array), offsets[array], index, values[array]);
    }
}

/* One at a time: for tails, and for tensors that are strided, sparse or not aligned to a packet.
 * The elements lie in one row of a sparse gradient, and in one block of int8 state. */
FO_INLINE void run_elements(fo_pass pass, coefficients c, const fo_plan *plan,
                            const fo_tensor *tensor, int64_t index, int count, vec_sums *sums) {
    if (!FO_PLAIN && tensor->sparse) {
        const fo_sparse *sparse = sparse_of(plan->sparse, tensor);
        const int64_t row = index / sparse->width;
        if (covers_only_rows(tensor, sparse)) { /* `row` counts entries */
            if (repeats_row(sparse, row)) return;
            index += (sparse->rows[row] - row) * sparse->width;
        } else if (!pass.measuring) {
            const int64_t entry = first_entry_from(sparse, row);
            if (entry == sparse->count || sparse->rows[entry] != row)
                skip_untouched(&c, sparse->zero_grad);
            if (!pass_runs(pass, &c)) return;
        }
    }
    fo_packet blocks[FO_ARRAYS] = {{{0}}};
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++)
        if (is_compact(pass, tensor, array) && pass_reads(pass, &c, array))
            blocks[array] = expand_block(load_block(tensor->data[array], index));
    FO_NO_UNROLL
    for (int i = 0; i < count; i++) run_element(pass, &c, plan, tensor, index + i, blocks, sums);
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++) {
        if (!is_compact(pass, tensor, array) || !pass_writes(pass, &c, array)) continue;
        FO_NO_UNROLL
        for (int i = count; i < FO_COMPACT_BLOCK; i++) blocks[array] = shifted_in(blocks[array], 0);
        store_block(&c, array, tensor->data[array], index, blocks[array]);
    }
}

FO_INLINE bool moves_in_packets(fo_pass pass, const fo_tensor *tensor) {
    uintptr_t addresses = 0;
    FO_UNROLL
    for (int array = 0; array < FO_ARRAYS; array++)
        if (pass_knows(pass, array)) addresses |= (uintptr_t)tensor->data[array];
    return !tensor->strided && !tensor->sparse && addresses % sizeof(fo_packet) == 0;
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
    const bool as_in_packets = pass.measuring && !tensor.data[FO_ROW_MEANS] && !tensor.sparse;
    const int32_t run = as_in_packets || tensor.compact ? WIDTH : 1, turn = FO_BLOCK_THREADS * run;
    FO_NO_UNROLL
    for (int32_t i = packed / turn * turn + thread * run; i < count; i += turn)
        if (i >= packed)
            run_elements(pass, c, plan, &tensor, begin + i, count - i < run ? count - i : run,
                         &sums);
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
