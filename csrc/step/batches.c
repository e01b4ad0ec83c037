/* Sees Muon's parameters as matrices, batches equal ones, and gives them their workspace. Batches
 * go by whole shapes, so that all ranks make the same ones. */
#include <inttypes.h>

#include "core/plan.h"
#include "step/iteration.h"

enum {
    MOST_STEPS = 100,
    /* Up to this shorter side, a CPU's bf16 products are mostly slower than its fp32 ones. */
    MOST_NARROW_SIDE = 64,
    MOMENTS = FO_OPERAND(muon, second_momentum_buffer),
    DIRECTION = FO_OPERAND(muon, direction),
    RESULT = FO_OPERAND(muon, result)
};

static int64_t product_of(const int64_t *sizes, int32_t begin, int32_t end) {
    int64_t product = 1;
    for (int32_t dim = begin; dim < end; dim++) product *= sizes[dim];
    return product;
}

static void check_options(const fo_work *step, int32_t position, const fo_batch *batch) {
    for (int option = FO_OPTION(muon, a); option < FO_MAX_OPTIONS; option++)
        if (batch->group->options.source[option])
            REFUSE(step, FO_BAD_OPTION, -1, "Muon's %s must be a number, not a CUDA tensor",
                   fo_option_name(fo_rules[FO_RULE_muon], option));
    if (!(options_of(batch)->ns_steps < MOST_STEPS))
        REFUSE(step, FO_BAD_OPTION, -1, "Number of steps must be less than %d, but ns_steps is %g",
               MOST_STEPS, options_of(batch)->ns_steps);
    const fo_list *splits = &batch->group->lists[MUON_ROW_SPLITS];
    double rows = 0;
    for (int32_t i = 0; i < splits->count; i++)
        rows += splits->values[i] >= 1 && splits->values[i] == floor(splits->values[i])
                    ? splits->values[i]
                    : NAN;
    if (splits->count &&
        (splits->count == 1 ? fmod((double)batch->rows, rows) != 0 : rows != (double)batch->rows))
        REFUSE(step, FO_BAD_OPTION, position,
               "it has %" PRId64 " rows, which its group's row_splits do not %s", batch->rows,
               splits->count == 1 ? "divide" : "add up to");
}

static bool is_narrow(const fo_batch *batch) {
    bool few_rows = true;
    for (int32_t i = 0; i < fo_part_count(batch); i++)
        few_rows &= fo_part_of(batch, i).rows <= MOST_NARROW_SIDE;
    return few_rows || batch->columns <= MOST_NARROW_SIDE;
}

static int product_format(const fo_param *param, const fo_batch *batch) {
    const fo_list *chosen = &batch->group->lists[MUON_FORMATS];
    if (param->view[FO_PARAM].format == FO_F64) return FO_F64;
    const bool on_gpu = param->device->backend->has_own_memory;
    if (!on_gpu && is_narrow(batch)) return FO_F32;
    if (chosen->count == 2 && chosen->values[on_gpu] == FO_BF16) return FO_BF16;
    return on_gpu ? FO_F16 : FO_F32;
}

fo_batch fo_batch_of(const fo_work *step, int32_t position, const fo_param *param) {
    const fo_view *view = &param->view[FO_PARAM];
    fo_batch batch = {&step->given->groups[param->group], param->whole_sizes, view->dims};
    const double matrices = options_of(&batch)->matrices;
    if (view->dims < 2 || (view->dims > 2 && matrices == MUON_ONLY_MATRICES))
        REFUSE(step, FO_BAD_TENSOR, position,
               "Muon takes only dense matrices, but its shape is %s%s",
               fo_shape_text(step, view->sizes, view->dims),
               view->dims < 2 ? "" : ". Say matrices='stacked' or matrices='flattened'");
    batch.first_dim = matrices == MUON_STACKED ? view->dims - 2 : 0;
    batch.rows = batch.whole_sizes[batch.first_dim];
    batch.columns = product_of(batch.whole_sizes, batch.first_dim + 1, batch.dims);
    batch.stack = product_of(view->sizes, 0, batch.first_dim);
    batch.ranks = param->split ? param->split_ranks : 1;
    batch.exchanged = param->sharded_dims >> batch.first_dim;
    /* The iteration does not mind the order of columns, which is all that channels_last changes. */
    batch.in_memory_order = !param->split && batch.first_dim == 0 && view->order == FO_PERMUTED &&
                            view->strides[0] == batch.columns;
    check_options(step, position, &batch);
    batch.format = product_format(param, &batch);
    /* Nor does it mind transposition, unless rows have a meaning. */
    batch.transposed = !param->split && !param->sparse && view->dims == 2 &&
                       view->order == FO_PERMUTED && options_of(&batch)->row_beta == 0 &&
                       !batch.group->lists[MUON_ROW_SPLITS].count;
    if (batch.transposed) {
        batch.in_memory_order = true;
        batch.rows = batch.columns;
        batch.columns = batch.whole_sizes[0];
    }
    if (options_of(&batch)->row_beta != 0 && param->sharded_dims >> (batch.first_dim + 1))
        REFUSE(step, FO_BAD_OPTION, position,
               "row_beta needs whole rows, but its columns are sharded");
    return batch;
}

static bool same_iteration(const fo_step_group *a, const fo_step_group *b) {
    bool same = true;
    for (int option = FO_OPTION(muon, a); a != b && option < FO_MAX_OPTIONS; option++)
        same &= a->options.value[option] == b->options.value[option];
    for (int list = 0; a != b && list < FO_MAX_LISTS; list++) {
        same &= a->lists[list].count == b->lists[list].count;
        for (int32_t i = 0; same && i < a->lists[list].count; i++)
            same = a->lists[list].values[i] == b->lists[list].values[i];
    }
    return same;
}

bool fo_same_batch(const fo_batch *a, const fo_batch *b) {
    return a->group && a->dims == b->dims && a->format == b->format &&
           a->transposed == b->transposed && a->in_memory_order == b->in_memory_order &&
           memcmp(a->whole_sizes, b->whole_sizes, (size_t)a->dims * sizeof(int64_t)) == 0 &&
           same_iteration(a->group, b->group);
}

/* A batch of shards has at least a matrix for each rank. */
bool fo_batch_is_full(const fo_table *table) {
    const fo_batch *batch = &table->batch;
    const int64_t count = table->tensors.count;
    return count * product_of(batch->whole_sizes, 0, batch->first_dim) >= batch->ranks &&
           (count + 1) * product_of(batch->whole_sizes, 0, batch->dims) >
               table->device->backend->batch_elements * batch->ranks;
}

/* Takes the state that the kernels do not see out of the parameter's operands. */
void fo_join_batch(fo_work *step, fo_table *table, int32_t position, fo_param *param) {
    const fo_batch *batch = &table->batch;
    const bool has_moments = batch->group && (param->operands & FO_BIT(MOMENTS));
    param->operands &= ~FO_BIT(MOMENTS);
    if (!has_moments) return;
    fo_view *view = &param->view[MOMENTS];
    const int64_t rows = product_of(param->view[FO_PARAM].sizes, 0, batch->first_dim + 1);
    if (view->count != rows || view->is_complex ||
        view->format != (batch->format == FO_F64 ? FO_F64 : FO_F32))
        REFUSE(step, FO_BAD_TENSOR, position,
               "%s must have a float%d number for each of the %" PRId64 " rows",
               fo_operand_text(step, table->rule, MOMENTS), batch->format == FO_F64 ? 64 : 32,
               rows);
    if (view->order != FO_ROW_MAJOR) SERVICE(step, make_dense, MOMENTS, view);
    *APPEND(step, table->moments) = *view;
    table->moments_operand = MOMENTS;
    hash_range(&step->hashes.written, view->data, view->count * format_bytes(view->format));
}

int32_t fo_part_count(const fo_batch *batch) {
    const int32_t count = batch->group->lists[MUON_ROW_SPLITS].count;
    return count ? count : 1;
}

fo_part fo_part_of(const fo_batch *batch, int32_t index) {
    const fo_list *splits = &batch->group->lists[MUON_ROW_SPLITS];
    const int64_t equal = splits->count == 1 ? (int64_t)splits->values[0] : 1;
    if (splits->count < 2) return (fo_part){0, batch->rows / equal, equal};
    fo_part part = {0, (int64_t)splits->values[index], 1};
    while (index--) part.first_row += (int64_t)splits->values[index];
    return part;
}

int64_t fo_parts_at_once(const fo_table *table, fo_part part) {
    const int64_t all = table->tensors.count * table->batch.stack * part.repeats,
                  each = part.rows * table->batch.columns;
    const int64_t fit = each ? table->device->backend->batch_elements / each : all;
    const int64_t rounds = fit >= all ? 1 : fit ? (all + fit - 1) / fit : all;
    return rounds ? (all + rounds - 1) / rounds : 0;
}

enum { DIRECTIONS, MOMENT_COPIES, ITERATES, SQUARES, AREAS };

static void make_room(int64_t *bytes, int area, int64_t needed) {
    if (needed > bytes[area]) bytes[area] = (needed + 255) / 256 * 256;
}

static void measure_workspace(const fo_table *table, int64_t *bytes) {
    const fo_batch *batch = &table->batch;
    const int64_t item = format_bytes(batch->format), count = table->tensors.count;
    make_room(bytes, DIRECTIONS, count * table->tensors.items[0].size * item);
    make_room(bytes, MOMENT_COPIES,
              table->moments.count * batch->stack * batch->rows * (int64_t)sizeof(double));
    for (int32_t i = 0; i < fo_part_count(batch); i++) {
        const fo_part part = fo_part_of(batch, i);
        const int64_t at_once = fo_parts_at_once(table, part);
        make_room(bytes, ITERATES, at_once * part.rows * batch->columns * item);
        make_room(bytes, SQUARES, at_once * fo_square_bytes(batch, part.rows, batch->columns));
    }
}

static void place(fo_table *table, char *workspace, const int64_t *bytes) {
    fo_batch *batch = &table->batch;
    batch->directions = workspace;
    batch->moments = batch->directions + bytes[DIRECTIONS];
    batch->iterates = batch->moments + bytes[MOMENT_COPIES];
    batch->squares = batch->iterates + bytes[ITERATES];
    for (int32_t i = 0; i < table->tensors.count; i++) {
        fo_tensor *tensor = &table->tensors.items[i];
        tensor->data[DIRECTION] = tensor->data[RESULT] =
            workspace + i * tensor->size * format_bytes(batch->format);
        tensor->format[DIRECTION] = fo_direction_format(batch);
        tensor->format[RESULT] = batch->format;
        tensor->arrays |= FO_BIT(DIRECTION) | FO_BIT(RESULT);
    }
}

/* The batches of a device take turns in one workspace. */
void fo_place_batches(const fo_work *step) {
    for (fo_table *first = step->tables; first; first = first->next) {
        if (!first->batch.group || first->batch.directions) continue;
        int64_t bytes[AREAS] = {256}, total = 0;
        for (const fo_table *table = first; table; table = table->next)
            if (table->batch.group && table->device == first->device)
                measure_workspace(table, bytes);
        for (int area = 0; area < AREAS; area++) total += bytes[area];
        char *workspace = SERVICE(step, allocate, first->device, (size_t)total);
        for (fo_table *table = first; table; table = table->next)
            if (table->batch.group && table->device == first->device)
                place(table, workspace, bytes);
    }
}
