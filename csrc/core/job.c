/* Runs a job's phases as tasks on its back end. */
#include "core/layouts.h"
#include "core/schedule.h"
#include "rules/list.h"

static fo_error submit(const fo_job *job, fo_task task) {
    schedule *work = job->host_memory;
    work->plan.stages = job->stages;
    task.upload = work->pending;
    work->pending.bytes = 0;
    return job->backend->run(&job->runtime, &work->plan, &task);
}

static fo_error sum_entries(const fo_job *job) {
    fo_error error = NULL;
    for (int32_t i = 0; job->sparse_count && i < job->tensor_count && !error; i++) {
        const fo_tensor *tensor = &job->tensors[i];
        const fo_sparse *sparse = sparse_of(job->sparse, tensor);
        if (!sparse || sparse->count == 0) continue;
        const fo_task task = {.kind = FO_SUM_ENTRIES,
                              .segment = {.layout = layout_of(job, tensor)},
                              .sparse = tensor->sparse - 1,
                              .entry_elements = sparse->count * sparse->width};
        error = submit(job, task);
    }
    return error;
}

fo_error fo_begin(const fo_job *job) {
    fo_make_schedule(job);
    return job->backend->sums_entries_first ? sum_entries(job) : NULL;
}

/* Runs a task once for each layout in use, or once in all if the layout makes no difference. */
static fo_error run(const fo_job *job, fo_task_kind kind, int rule) {
    const schedule *work = job->host_memory;
    fo_task task = {.kind = kind, .rule = rule, .segment = {.tensor_count = job->tensor_count}};
    if (kind == FO_SUM_TENSORS) return submit(job, task);
    for (int layout = 0; layout < FO_LAYOUT_COUNT; layout++) {
        task.segment = work->segments[layout];
        const bool per_chunk = FO_BIT(kind) & FO_CHUNK_TASKS;
        if ((per_chunk ? task.segment.chunk_count : task.segment.tensor_count) == 0) continue;
        const fo_error error = submit(job, task);
        if (error) return error;
    }
    return NULL;
}

/* Runs the tasks whose bits are set, in the order of their kinds. */
static fo_error run_all(const fo_job *job, unsigned tasks, int rule) {
    fo_error error = NULL;
    for (; tasks && !error; tasks &= tasks - 1)
        error = run(job, (fo_task_kind)__builtin_ctz(tasks), rule);
    return error;
}

static const char NO_SUMS[] =
    "the job began with no stage that needs a norm, and has no room for one";

fo_error fo_measure_gradients(const fo_job *job) {
    if (!((const schedule *)job->host_memory)->has_sums) return NO_SUMS;
    return run_all(job, FO_BIT(FO_PREPARE) | FO_BIT(FO_MEASURE) | FO_BIT(FO_SUM_TENSORS),
                   FO_RULE_norm);
}

fo_sums *fo_tensor_sums(const fo_job *job) {
    return ((const schedule *)job->host_memory)->plan.tensor_sums;
}

fo_error fo_add_sums(const fo_job *job, const fo_sums *parts, int32_t count, fo_sums *total,
                     double *norm) {
    const fo_plan plan = {
        .tensor_sums = (fo_sums *)parts, .total = total, .norm = norm, .tensor_count = count};
    return job->backend->run(&job->runtime, &plan, &(fo_task){.kind = FO_SUM_JOB});
}

fo_error fo_total_norm(const fo_job *job, double *norm) {
    if (!((const schedule *)job->host_memory)->has_sums) return NO_SUMS;
    return fo_add_sums(job, fo_tensor_sums(job), job->tensor_count, NULL, norm);
}

fo_error fo_prepare(const fo_job *job) {
    const fo_rule *rule = fo_rules[job->rule];
    ((schedule *)job->host_memory)->applies = job->backend->has_own_memory;
    unsigned tasks = FO_BIT(FO_PREPARE);
    if (has_row_tasks(job)) tasks |= FO_BIT(FO_SUM_SQUARES) | FO_BIT(FO_FINISH_ROWS);
    if (rule->traits & FO_COLUMN_STATE) tasks |= FO_FACTORING_TASKS;
    if (rule->kind != FO_ELEMENTWISE) tasks |= FO_BIT(FO_MEASURE) | FO_BIT(FO_SUM_TENSORS);
    return run_all(job, tasks, job->rule);
}

bool fo_may_apply_rule(const fo_job *job) { return ((const schedule *)job->host_memory)->applies; }

fo_error fo_update(const fo_job *job) {
    const bool concludes = fo_rules[job->rule]->kind == FO_MEASURING;
    return run_all(job, (concludes ? FO_BIT(FO_CONCLUDE) : 0) | FO_BIT(FO_UPDATE), job->rule);
}

fo_error fo_carry(const fo_job *job) { return run(job, FO_CARRY, job->rule); }
