/* Between Muon's two passes: turns a batch's directions into its results, in place. The elementwise
 * work is done by small jobs on the workspace. */
#include "step/iteration.h"

typedef struct {
    const fo_work *step;
    const fo_table *table;
    const fo_batch *batch;
} context;

/* A job in which each tensor is a gradient `from` and a parameter `to`, in a group of its own. */
typedef struct {
    fo_job job;
    fo_tensor *tensors;
    fo_group *groups;
} small_job;

/* Equal runs of elements, a fixed number of elements apart. */
typedef struct {
    char *data;
    int64_t stride;
    int format;
} runs;

static char *run_at(runs x, int64_t index) {
    return x.data + index * x.stride * format_bytes(x.format);
}

static small_job make_job(const context *at, int rule, int64_t count, int64_t size, runs to,
                          runs from, double lr) {
    small_job made = {{.rule = rule, .tensor_count = (int32_t)count, .group_count = 1},
                      SERVICE(at->step, allocate, NULL, (size_t)count * sizeof(fo_tensor)),
                      SERVICE(at->step, allocate, NULL, (size_t)count * sizeof(fo_group))};
    made.groups[0] = (fo_group){.value = {[FO_LR] = lr, [FO_GIVEN_STEP] = 1}};
    for (int64_t i = 0; i < count; i++)
        made.tensors[i] = (fo_tensor){.data = {run_at(to, i), run_at(from, i)},
                                      .size = size,
                                      .arrays = FO_BIT(FO_PARAM) | FO_BIT(FO_GRAD),
                                      .format = {to.format, from.format}};
    made.job.tensors = made.tensors;
    made.job.groups = made.groups;
    return made;
}

/* Each tensor reads an option from its own entry in a list of sums, on the device. */
static void read_from_sums(small_job *made, int option, const double *first) {
    made->job.group_count = made->job.tensor_count;
    for (int32_t i = made->job.tensor_count - 1; i >= 0; i--) {
        made->groups[i] = made->groups[0];
        made->groups[i].source[option] = (const char *)first + i * sizeof(fo_sums);
        made->groups[i].source_format[option] = FO_F64;
        made->tensors[i].group = i;
    }
}

static void measure(const context *at, fo_job *job) {
    fo_start_job(at->step, at->table->device, job);
    RUN(at->step, at->table->device, fo_prepare(job));
}

static void run(const context *at, fo_job *job) {
    measure(at, job);
    RUN(at->step, at->table->device, fo_update(job));
}

/* `known` are the matrices' sums of squares, or NULL. */
static void normalise(const context *at, int64_t count, int64_t size, runs to, runs from,
                      const fo_sums *known, double norm) {
    if (!known) {
        small_job squares = make_job(at, FO_RULE_l2norm, count, size, from, from, 0);
        measure(at, &squares.job);
        known = fo_tensor_sums(&squares.job);
    }
    small_job scaling = make_job(at, FO_RULE_scale, count, size, to, from, norm);
    /* Below this, the squares of fp32 elements underflow and the norm is too small. */
    scaling.groups->value[FO_OPTION(scale, least_norm)] = fmax(options_of(at->batch)->eps, 1e-15);
    read_from_sums(&scaling, FO_OPTION(scale, squares), &known->first);
    run(at, &scaling.job);
}

static void normalise_rows(const context *at, int64_t count, int64_t rows, runs matrices,
                           runs moments, double scale) {
    const int64_t columns = at->batch->columns;
    small_job made =
        make_job(at, FO_RULE_normuon, count, rows * columns, matrices, matrices, scale);
    made.groups->value[FO_OPTION(normuon, beta)] = options_of(at->batch)->row_beta;
    const fo_axis axes[] = {{columns, {1, 1}}, {rows, {columns, columns}}};
    made.job.axes = axes;
    made.job.axis_count = 2;
    for (int64_t i = 0; i < count; i++) {
        fo_tensor *tensor = &made.tensors[i];
        const int place = tensor->size == 1 ? (int)FO_STATE : (int)FO_STORED_ROWS;
        tensor->form = tensor->size == 1 ? FO_UNIT_MATRICES : FO_MATRICES;
        tensor->arrays |= tensor->size == 1 ? FO_BIT(FO_STATE) : 0;
        tensor->axis_count = 2;
        tensor->data[place] = run_at(moments, i);
        tensor->format[place] = moments.format;
    }
    run(at, &made.job);
}

static double lr_scale(double adjustment, double rows, double columns) {
    if (adjustment == MUON_MATCH_RMS_ADAMW) return 0.2 * sqrt(fmax(rows, columns));
    return sqrt(adjustment == MUON_SPECTRAL_UNCLAMPED ? rows / columns : fmax(1.0, rows / columns));
}

static int moment_format(const fo_batch *batch) {
    return batch->format == FO_F64 ? FO_F64 : FO_F32;
}

/* One part of each of `count` whole matrices. */
static void orthogonalise_part(const context *at, fo_part part, int64_t count, char *matrices,
                               char *moments, const fo_sums *known) {
    const fo_batch *batch = at->batch;
    const int64_t columns = batch->columns, size = part.rows * columns,
                  rows_apart = batch->rows / part.repeats;
    const runs all = {matrices + part.first_row * columns * format_bytes(batch->format),
                      rows_apart * columns, batch->format};
    const runs other = {batch->iterates, size, batch->format};
    const double scale =
        lr_scale(options_of(batch)->adjust_lr, (double)(batch->transposed ? columns : part.rows),
                 (double)(batch->transposed ? part.rows : columns));
    const double iteration_scale = moments ? 1 : scale;
    const int64_t at_once = fo_parts_at_once(at->table, part);
    count *= part.repeats;
    for (int64_t done = 0; done < count; done += at_once) {
        const int64_t now = count - done < at_once ? count - done : at_once;
        const runs results = {run_at(all, done), all.stride, all.format};
        normalise(at, now, size, fo_starts_in_result(batch, part.rows, columns) ? results : other,
                  (runs){results.data, results.stride, fo_direction_format(batch)},
                  known ? known + done : NULL,
                  options_of(batch)->ns_steps > 0 ? FO_ITERATE_NORM : iteration_scale);
        fo_iterate(at->step, at->table, now,
                   (fo_matrices_view){results.data, part.rows, columns, results.stride, columns, 1},
                   (fo_matrices_view){other.data, part.rows, columns, size, columns, 1},
                   iteration_scale);
        if (!moments) continue;
        const int format = moment_format(batch);
        normalise_rows(at, now, part.rows, results,
                       (runs){moments + (done * rows_apart + part.first_row) * format_bytes(format),
                              rows_apart, format},
                       scale);
    }
}

/* Only the device knows which tensors take the rule. So the rows' moments advance in a copy, which
 * is kept where the first pass has run. */
static void copy_moments(const context *at, int64_t each, bool back) {
    const fo_table *table = at->table;
    const runs copies = {at->batch->moments, each, moment_format(at->batch)};
    small_job made = make_job(at, FO_RULE_scale, table->moments.count, each, copies, copies, 1);
    for (int32_t i = 0; i < table->moments.count; i++)
        made.tensors[i].data[back ? FO_PARAM : FO_GRAD] = table->moments.items[i].data;
    made.groups->value[FO_OPTION(scale, idle_at_zero)] = 1;
    if (back) read_from_sums(&made, FO_LR, &fo_tensor_sums(&table->job)->largest);
    run(at, &made.job);
}

static fo_shards shards_of(const context *at) {
    const fo_table *table = at->table;
    const fo_batch *batch = at->batch;
    fo_shards shards = {table->device,
                        fo_direction_format(batch),
                        batch->directions,
                        table->tensors.count * batch->stack,
                        table->tensors.items[0].size / batch->stack,
                        batch->rows * batch->columns,
                        table->positions.items[0],
                        batch->first_dim};
    for (const fo_table *earlier = at->step->tables; batch->exchanged && earlier != table;
         earlier = earlier->next)
        if (earlier->split == table->split)
            shards.turn += earlier->tensors.count * earlier->batch.stack;
    return shards;
}

void fo_orthogonalise(const fo_work *step, const fo_table *table) {
    const fo_batch *batch = &table->batch;
    const context at = {step, table, batch};
    if (batch->stack * batch->rows * batch->columns == 0) return;
    fo_shards shards = shards_of(&at), rows = shards;
    rows.format = moment_format(batch);
    rows.data = batch->moments;
    rows.size_each /= batch->columns;
    rows.whole_size_each = batch->rows;
    rows.one_per_row = true;

    char *matrices = batch->directions, *moments = table->moments.count ? batch->moments : NULL;
    int64_t count = shards.count;
    if (moments) copy_moments(&at, batch->stack * rows.size_each, false);
    if (batch->exchanged) matrices = SERVICE(step, gather, &shards, &count);
    if (batch->exchanged && moments) moments = SERVICE(step, gather, &rows, &count);
    for (int32_t i = 0; count && i < fo_part_count(batch); i++) {
        const fo_part part = fo_part_of(batch, i);
        const bool measured = !batch->exchanged && batch->stack == 1 && part.rows == batch->rows;
        orthogonalise_part(&at, part, count, matrices, moments,
                           measured ? fo_tensor_sums(&table->job) : NULL);
    }
    shards.format = batch->format;
    if (batch->exchanged) SERVICE(step, scatter, &shards, matrices, count);
    if (batch->exchanged && table->moments.count) SERVICE(step, scatter, &rows, moments, count);
    if (table->moments.count) copy_moments(&at, batch->stack * rows.size_each, true);
}
