/* Runs a checked step: makes each table a job, joins their sums, and takes them through their
 * phases. */
#include "rules/sums.h"
#include "step/step.h"

#define EACH_TABLE(table, step) \
    for (fo_table *table = (step)->tables; table; (table) = (table)->next)

static const float *fetch_number(const fo_work *step, const void *handle, const fo_table *table) {
    return handle ? SERVICE(step, fetch, handle, table->device, FO_F32) : NULL;
}

/* Does everything that can fail short of a launch, and writes nothing. */
void fo_start_job(const fo_work *step, const fo_device *device, fo_job *job) {
    job->backend = device->backend;
    job->runtime = device->runtime;
    const fo_memory memory = fo_memory_needed(job);
    job->host_memory = SERVICE(step, allocate, NULL, memory.host_bytes);
    if (memory.device_bytes)
        job->device_memory = SERVICE(step, allocate, device, memory.device_bytes);
    RUN(step, device, fo_begin(job));
}

static void begin_job(const fo_work *step, fo_table *table) {
    const fo_description *given = step->given;
    fo_job *job = &table->job;
#define X(type, name, off, most) .name = (type)given->stages[FO_STAGE_##name],
    *job = (fo_job){
        .rule = table->rule,
        .tensor_count = table->tensors.count,
        .group_count = table->groups.count,
        .axis_count = table->axes.count,
        .sparse_count = table->sparse.count,
        .scales_count = table->scales.count,
        .offloads = table->offloads,
        .tensors = table->tensors.items,
        .groups = table->groups.items,
        .axes = table->axes.items,
        .sparse = table->sparse.items,
        .scales = table->scales.items,
        .stages = {.grad_scale = fetch_number(step, given->grad_scale, table),
                   .found_inf = fetch_number(step, given->found_inf, table),
                   .only_accumulates = given->only_accumulates,
                   FO_STAGES(X)},
    };
#undef X
    fo_start_job(step, table->device, job);
}

static void share_sums(const fo_work *step, const fo_table *table) {
    if (table->split)
        SERVICE(step, share_sums, table->split, table->device, fo_tensor_sums(&table->job),
                table->tensors.count);
}

typedef struct {
    fo_sums sums;
    double norm;
} total;

static bool joins(const fo_table *table, int32_t rule) { return rule < 0 || table->rule == rule; }

/* Adds up the sums of a rule's jobs, or for -1 of all, on the device of the first of them. */
static void add_totals(const fo_work *step, const fo_table *lead, int32_t rule, total *result) {
    if (step->table_count == 1 && lead->counted && !step->given->spans_ranks) {
        RUN(step, lead->device,
            fo_add_sums(&lead->job, fo_tensor_sums(&lead->job), lead->tensors.count, &result->sums,
                        &result->norm));
        return;
    }
    fo_sums *parts =
        SERVICE(step, allocate, lead->device, (size_t)step->table_count * sizeof *parts);
    int32_t count = 0;
    EACH_TABLE (table, step) {
        if (!joins(table, rule) || !table->counted) continue;
        const bool beside = table->device == lead->device;
        fo_sums *part =
            beside ? &parts[count] : SERVICE(step, allocate, table->device, sizeof *part);
        RUN(step, table->device,
            fo_add_sums(&table->job, fo_tensor_sums(&table->job), table->tensors.count, part,
                        NULL));
        if (!beside)
            SERVICE(step, copy, lead->device, &parts[count], table->device, part, sizeof *part);
        count++;
    }
    RUN(step, lead->device, fo_add_sums(&lead->job, parts, count, &result->sums, &result->norm));
    if (!step->given->spans_ranks) return;
    SERVICE(step, share_sums, FO_ALL_RANKS, lead->device, &result->sums, 1);
    RUN(step, lead->device, fo_add_sums(&lead->job, &result->sums, 1, NULL, &result->norm));
}

/* Gives those jobs their total, each on its own device. */
static void join_sums(const fo_work *step, const fo_table *lead, int32_t rule) {
    total *result = SERVICE(step, allocate, lead->device, sizeof *result), *here = result;
    add_totals(step, lead, rule, result);
    const fo_device *device = lead->device;
    EACH_TABLE (table, step) {
        if (!joins(table, rule)) continue;
        if (table->device != device) {
            device = table->device;
            here = SERVICE(step, allocate, device, sizeof *here);
            SERVICE(step, copy, device, here, lead->device, result, sizeof *here);
        }
        if (rule < 0) table->job.stages.grad_norm = &here->norm;
        else table->job.stages.rule_totals = &here->sums;
    }
}

/* A rank with no gradients still takes part in the norm. */
static void join_with_nothing(const fo_work *step) {
    const fo_description *given = step->given;
    fo_sums sums = sums_zero();
    if (given->spans_ranks) SERVICE(step, share_sums, FO_ALL_RANKS, NULL, &sums, 1);
    double *norm = SERVICE(step, allocate, NULL, sizeof *norm);
    *norm = sums_norm(&sums);
    if (given->spans_ranks && given->grad_norm)
        SERVICE(step, copy, given->norm_device, given->grad_norm, NULL, norm, sizeof *norm);
    EACH_TABLE (carrier, step) {
        double *here = SERVICE(step, allocate, carrier->device, sizeof *here);
        SERVICE(step, copy, carrier->device, here, NULL, norm, sizeof *norm);
        carrier->job.stages.grad_norm = here;
    }
}

static void take_norm(const fo_work *step) {
    if (!step->tables || step->tables->carries) {
        join_with_nothing(step);
        return;
    }
    fo_table *reporter = NULL;
    EACH_TABLE (table, step) {
        if (table->carries) continue;
        if (!reporter && table->device == step->given->norm_device) reporter = table;
        RUN(step, table->device, fo_measure_gradients(&table->job));
        share_sums(step, table);
    }
    join_sums(step, step->tables, -1);
    if (reporter) reporter->job.stages.last_grad_norm = step->given->grad_norm;
    else if (step->given->grad_norm)
        REFUSE(step, FO_BAD_TENSOR, -1, "grad_norm must be on the device of a parameter");
}

static void prepare(const fo_work *step, const fo_table *table) {
    if (table->carries) return;
    RUN(step, table->device, fo_prepare(&table->job));
    if (fo_rules[table->rule]->kind == FO_MEASURING) share_sums(step, table);
}

void fo_run(fo_work *step) {
    fo_place_batches(step);
    EACH_TABLE (table, step) begin_job(step, table);
    if (fo_takes_norm(step->given->stages)) take_norm(step);
    SERVICE(step, commit);
    /* These come first, so that a rank with only their carriers joins in at the same point. */
    EACH_TABLE (table, step) {
        if (!(fo_rules[table->rule]->traits & FO_SUMS_OVER_ALL) || table->job.stages.rule_totals)
            continue;
        EACH_TABLE (other, step)
            if (other->rule == table->rule) prepare(step, other);
        join_sums(step, table, table->rule);
    }
    EACH_TABLE (table, step) {
        if (table->carries) {
            fo_run_carriers(step, table);
            continue;
        }
        if (!table->job.stages.rule_totals) prepare(step, table);
        if (table->batch.group && !step->given->only_accumulates && fo_may_apply_rule(&table->job))
            fo_orthogonalise(step, table);
        RUN(step, table->device, fo_update(&table->job));
    }
}
