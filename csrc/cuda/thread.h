/* One CUDA thread's work, in plain C. Compiled once for each layout. */
#pragma once

#include "core/prepare.h"
#include "cuda/loads.h"

/* All loads are issued before any arithmetic waits for one. `next` is where the thread goes on, or
 * negative: fetching that into L2 keeps memory busy during the arithmetic. */
FO_INLINE void run_bundles(fo_pass pass, const coefficients *c, const fo_plan *plan,
                           const fo_tensor *tensor, place at, int64_t next, vec_sums *sums) {
    bundle stored[FO_ARRAYS];
    load_bundles(pass, c, tensor, at, stored);
    factors found = {{0}};
    if (has_factors(pass, tensor)) found = load_factors(pass, plan, tensor, at, WIDTH);
    if (next >= 0) prefetch_bundles(pass, c, tensor, next);
    vec values[WIDTH][FO_ARRAYS];
    unpack_bundles(pass, tensor, stored, values);
    if (has_factors(pass, tensor)) place_factors(pass, &found, values, WIDTH);
    run_pipeline(pass, c, format_of(tensor->format, FO_PARAM), values, WIDTH, sums);
    FO_EACH (array, FO_ARRAYS) {
        if (!pass_writes(pass, c, array)) continue;
#if FO_MASTER_OR_INT8
        if (is_blocked(pass, tensor->blocked, array)) {
            store_block(pass.rule, c, tensor, array, at.index,
                        round_block(c, at.index, values, array));
            continue;
        }
#endif
        const bundle packed =
            pack(format_of(tensor->format, array), pass.rule, c, at.index, at.split, values, array);
        store_bundle(tensor, array, at.index, at.split, &packed);
    }
}

/* Drops a packet's first half-word, and appends another. */
FO_INLINE fo_packet shifted_in(fo_packet x, uint32_t half) {
    const fo_packet shifted = {{x.word[0] >> 16 | x.word[1] << 16,
                                x.word[1] >> 16 | x.word[2] << 16,
                                x.word[2] >> 16 | x.word[3] << 16, x.word[3] >> 16 | half << 16}};
    return shifted;
}

/* `blocks` holds the upper halves of the blocks of int8 state that the element is in, its own
 * first. */
FO_INLINE void run_element(fo_pass pass, const coefficients *c, const fo_plan *plan,
                           const fo_tensor *tensor, place at, fo_packet *blocks, vec_sums *sums) {
    int64_t offsets[FO_ARRAYS];
    vec values[FO_ARRAYS];
    find_offsets(plan, tensor, at, offsets);
    load_elements(pass, c, tensor, offsets, values);
    if (has_factors(pass, tensor)) {
        const factors found = load_factors(pass, plan, tensor, at, 1);
        place_factors(pass, &found, &values, 1);
    }
#if FO_MASTER_OR_INT8
    FO_EACH (array, FO_ARRAYS)
        if (is_blocked(pass, tensor->blocked, array))
            values[array] = vec_from_bf16((vec_halves)blocks[array].word[0]);
#endif
    run_pipeline(pass, c, format_of(tensor->format, FO_PARAM), &values, 1, sums);
    FO_EACH (array, FO_ARRAYS) {
#if FO_MASTER_OR_INT8
        if (is_blocked(pass, tensor->blocked, array)) {
            const vec_bits rounded = round_for_int8(values[array], c->seed, noise_phase(at.index));
            blocks[array] = shifted_in(blocks[array], rounded >> 16);
            continue;
        }
#endif
        if (pass_writes(pass, c, array))
            store_run(pass.rule, c, array, tensor->data[array], format_of(tensor->format, array),
                      offsets[array], at.index, 1, values[array]);
    }
}

/* One at a time: for tails, and for tensors that cannot move in bundles. The elements lie in one
 * row of a sparse gradient. With int8 state they are one block. */
FO_INLINE void run_elements(fo_pass pass, const coefficients *c, const fo_plan *plan,
                            const fo_tensor *tensor, place at, int count, vec_sums *sums) {
    fo_packet blocks[FO_ARRAYS] = {{{0}}};
#if FO_MASTER_OR_INT8
    const int64_t first = at.index;
    FO_EACH (array, FO_ARRAYS)
        if (is_blocked(pass, tensor->blocked, array) && pass_reads(pass, c, array))
            blocks[array] = expand_block(pass.rule, array, load_block(tensor, array, first));
#endif
    FO_NO_UNROLL
    for (int i = 0; i < count; i++, at.index++, at.grad++)
        run_element(pass, c, plan, tensor, at, blocks, sums);
#if FO_MASTER_OR_INT8
    FO_EACH (array, FO_ARRAYS)
        if (is_blocked(pass, tensor->blocked, array) && pass_writes(pass, c, array))
            store_block(pass.rule, c, tensor, array, first, blocks[array]);
#endif
}

/* FO_MEASURE and FO_UPDATE: a block takes a chunk. Returns this thread's share of its sums. */
FO_INLINE fo_sums chunk_thread(fo_pass pass, const fo_plan *plan, const fo_segment *segment,
                               int64_t block, int thread) {
    const int64_t chunk = segment->first_chunk + block;
    const int32_t which = find_tensor(plan->chunk_starts, segment, chunk);
    const coefficients shared = *coefficients_of(plan, segment, which);
    const fo_tensor tensor = local_tensor(plan, which);
    if (!pass_runs(pass, &shared)) return sums_zero();

    const int64_t begin = (chunk - plan->chunk_starts[which]) * plan->chunk_size;
    const int32_t count =
        tensor.size - begin < plan->chunk_size ? (int32_t)(tensor.size - begin) : plan->chunk_size;
    const bool bundles = rows_hold_bundles(plan, &tensor);
    const int32_t packed = bundles && lies_in_packets(pass, &tensor) ? count / WIDTH * WIDTH : 0;
    const bool splits = splits_bundles(pass, plan, &tensor);
    vec_sums sums = vec_sums_zero();
    place at = {0};
    FO_NO_UNROLL
    for (int32_t i = thread * WIDTH; i < packed; i += FO_BLOCK_THREADS * WIDTH) {
        coefficients c = shared;
        const int32_t next = i + FO_BLOCK_THREADS * WIDTH;
        const bool looks_ahead = next < packed && !tensor.sparse;
        at.split = splits && next - thread * WIDTH <= packed; /* all threads have a bundle */
        if (locate(pass, &c, plan, &tensor, begin + i - (at.split ? thread * WIDTH / 2 : 0), &at))
            run_bundles(pass, &c, plan, &tensor, at, looks_ahead ? begin + next : -1, &sums);
    }
    /* Sums take the same elements on the same threads whether they come in packets or not. */
    const int32_t run = (pass.measuring && bundles) || tensor.blocked ? WIDTH : 1;
    const int32_t turn = FO_BLOCK_THREADS * run;
    at.entry = 0;
    FO_NO_UNROLL
    for (int32_t i = packed / turn * turn + thread * run; i < count; i += turn) {
        coefficients c = shared;
        if (i >= packed && locate(pass, &c, plan, &tensor, begin + i, &at))
            run_elements(pass, &c, plan, &tensor, at, count - i < run ? count - i : run, &sums);
    }
    return vec_sums_total(sums);
}

/* FO_PREPARE, FO_CONCLUDE and FO_CARRY: a thread takes a tensor. */
FO_INLINE void tensor_thread(const fo_plan *plan, const fo_task *task, int64_t block, int thread) {
    const int64_t index = block * FO_BLOCK_THREADS + thread;
    if (index >= task->segment.tensor_count) return;
    const int32_t tensor = task->segment.first_tensor + (int32_t)index;
    if (task->kind == FO_PREPARE) prepare_tensor(task->rule, plan, &task->segment, tensor);
    else if (task->kind == FO_CARRY) carry_group(task->rule, plan, tensor);
    else conclude_tensor(task->rule, plan, &task->segment, tensor);
}
