/* Plans a job, and runs its phases as tasks on a back end. */
#include "core/matrices.h"
#include "core/plan.h"
#include "rules/list.h"

/* What a CPU thread spends on starting a tensor, in elements. */
enum { TENSOR_COST = 64 };

/* Host memory starts with this. The tables follow, and are mirrored in device memory. */
typedef struct {
    fo_plan plan;
    fo_segment segments[FO_LAYOUT_COUNT];
    bool applies;
} schedule;

/* Byte offsets from the start of the tables. Only those before `uploaded` are filled by the host.
 */
typedef struct {
    size_t tensors, chunk_starts, groups, axes, sparse, uploaded;
    size_t coefficients, chunk_sums, tensor_sums, entry_sums, factors, end;
    int32_t chunk_size;
} memory_map;

static size_t aligned(size_t bytes) { return (bytes + 15) / 16 * 16; }

static int64_t chunks_in(int64_t size, int32_t chunk_size) {
    return (size + chunk_size - 1) >> __builtin_ctz((unsigned)chunk_size);
}

static size_t starts_bytes(const fo_job *job) {
    return aligned(((size_t)job->tensor_count + 1) * sizeof(int64_t));
}

static int64_t work_size(const fo_job *job, const fo_tensor *tensor) {
    const fo_sparse *sparse = sparse_of(job->sparse, tensor);
    return covers_only_rows(tensor, sparse) ? sparse->count * sparse->width : tensor->size;
}

static size_t scratch_bytes(const fo_tensor *tensor, int64_t size) {
    return aligned((size_t)size *
                   (tensor->format[FO_PARAM] == FO_F64 ? sizeof(double) : sizeof(float)));
}

/* A CPU sums a sparse gradient's repeats as it goes. A GPU does so first, in this much space. */
static size_t entry_sum_bytes(const fo_job *job, const fo_tensor *tensor) {
    const fo_sparse *sparse = sparse_of(job->sparse, tensor);
    return sparse && job->backend->upload ? scratch_bytes(tensor, sparse->count * sparse->width)
                                          : 0;
}

static size_t factor_bytes(const fo_job *job) {
    size_t bytes = 0;
    for (int32_t i = 0; fo_rules[job->rule]->factored && i < job->tensor_count; i++) {
        const fo_tensor *tensor = &job->tensors[i];
        if (!tensor->data[FO_ROW_MEANS]) continue;
        const fo_matrices m = matrices_of(job->axes, tensor);
        bytes += scratch_bytes(tensor, row_scratch_size(&m)) +
                 scratch_bytes(tensor, column_scratch_size(&m));
    }
    return bytes;
}

/* Gives a factored tensor its factors as two more arrays, spread along its rows and its columns. */
static char *attach_factors(fo_tensor *tensor, fo_axis *all_axes, char *scratch) {
    const fo_matrices m = matrices_of(all_axes, tensor);
    fo_axis *axes = all_axes + tensor->first_axis;
    for (int array = FO_ROW_FACTORS; array <= FO_COLUMN_FACTORS; array++) {
        const bool of_rows = array == FO_ROW_FACTORS;
        tensor->data[array] = scratch;
        tensor->format[array] = tensor->format[FO_PARAM] == FO_F64 ? FO_F64 : FO_F32;
        tensor->arrays |= FO_BIT(array);
        tensor->strided |= FO_BIT(array);
        scratch += scratch_bytes(tensor, of_rows ? row_scratch_size(&m) : column_scratch_size(&m));
        int64_t stride = 1;
        for (int i = 0; i < tensor->axis_count; i++) {
            const bool spread = i == (of_rows ? 0 : 1);
            axes[i].stride[array] = spread ? 0 : stride;
            stride *= spread ? 1 : axes[i].size;
        }
    }
    return scratch;
}

static memory_map map_memory(const fo_job *job) {
    int64_t elements = 0;
    for (int32_t i = 0; i < job->tensor_count; i++) elements += work_size(job, &job->tensors[i]);
    const size_t tensors = (size_t)job->tensor_count;
    memory_map map = {.chunk_size = job->backend->chunk_size(elements)};
    const size_t most_chunks = (size_t)chunks_in(elements, map.chunk_size) + tensors;
    const bool sums = fo_rules[job->rule]->kind != FO_ELEMENTWISE ||
                      job->stages.max_grad_norm != 0 || job->stages.skip_nonfinite;
    map.chunk_starts = aligned(tensors * sizeof(fo_tensor));
    map.groups = map.chunk_starts + starts_bytes(job);
    map.axes = map.groups + aligned((size_t)job->group_count * sizeof(fo_group));
    map.sparse = map.axes + aligned((size_t)job->axis_count * sizeof(fo_axis));
    map.uploaded = map.sparse + aligned((size_t)job->sparse_count * sizeof(fo_sparse));
    map.coefficients = map.uploaded;
    map.chunk_sums = map.coefficients + tensors * FO_COEFFICIENT_BYTES;
    map.tensor_sums = map.chunk_sums + (sums ? most_chunks * sizeof(fo_sums) : 0);
    map.factors = map.entry_sums = map.tensor_sums + (sums ? tensors * sizeof(fo_sums) : 0);
    for (int32_t i = 0; job->sparse_count && i < job->tensor_count; i++)
        map.factors += entry_sum_bytes(job, &job->tensors[i]);
    map.end = map.factors + factor_bytes(job);
    return map;
}

fo_memory fo_memory_needed(const fo_job *job) {
    const memory_map map = map_memory(job);
    const size_t header = aligned(sizeof(schedule)) + starts_bytes(job);
    if (job->backend->upload) return (fo_memory){header + map.uploaded, map.end};
    return (fo_memory){header + map.end, 0};
}

/* Whether the gradient has the parameter's format, and all state has the given one. */
static bool has_formats(const fo_tensor *tensor, int state_format) {
    bool all = tensor->format[FO_GRAD] == tensor->format[FO_PARAM];
    for (int array = FO_STATE; array < FO_ACCUMULATOR; array++)
        all &= !tensor->data[array] || tensor->format[array] == state_format;
    return all;
}

static int layout_of(const fo_job *job, const fo_tensor *tensor) {
    const fo_stages *stages = &job->stages;
    const int format = tensor->format[FO_PARAM];
    if (format == FO_F64) return FO_LAYOUT_f64;
    const bool staged = (stages->grad_scale && !stages->keep_grads) ||
                        stages->max_grad_value != 0 ||
                        (tensor->arrays & (FO_BIT(FO_ACCUMULATOR) | FO_BIT(FO_AVERAGE)));
    if (staged || tensor->sparse || !tensor->data[FO_GRAD] ||
        !has_formats(tensor, format == FO_BF16 ? FO_BF16 : FO_F32))
        return FO_LAYOUT_mixed;
    if (format == FO_F32) return FO_LAYOUT_f32;
    if (format == FO_F16) return tensor->data[FO_MASTER] ? FO_LAYOUT_mixed : FO_LAYOUT_f16;
    /* A CPU loads fp32 factors as it does any array, and expands int8 state outside its kernels. */
    const bool on_cpu = !job->backend->upload;
    if (on_cpu && tensor->data[FO_ROW_MEANS]) return FO_LAYOUT_mixed;
    return tensor->data[FO_MASTER] || (tensor->compact && !on_cpu) ? FO_LAYOUT_compact
                                                                   : FO_LAYOUT_bf16;
}

/* Fills the segments and gives the tensors in their order. `layouts` is scratch space. */
static const fo_tensor *sort_by_layout(const fo_job *job, fo_tensor *sorted, fo_segment *segments,
                                       int64_t *layouts) {
    int32_t next[FO_LAYOUT_COUNT] = {0};
    bool in_order = true;
    for (int32_t i = 0; i < job->tensor_count; i++) {
        layouts[i] = layout_of(job, &job->tensors[i]);
        next[layouts[i]]++;
        in_order &= i == 0 || layouts[i - 1] <= layouts[i];
    }
    for (int32_t layout = 0, first = 0; layout < FO_LAYOUT_COUNT; layout++) {
        segments[layout] =
            (fo_segment){.first_tensor = first, .tensor_count = next[layout], .layout = layout};
        next[layout] = first;
        first += segments[layout].tensor_count;
    }
    if (in_order && !job->backend->upload && !fo_rules[job->rule]->factored && !job->sparse_count)
        return job->tensors;
    for (int32_t i = 0; i < job->tensor_count; i++) {
        fo_tensor *place = &sorted[next[layouts[i]]++];
        *place = job->tensors[i];
        place->size = work_size(job, place);
    }
    return sorted;
}

static fo_error sum_entries(const fo_job *job, const fo_plan *plan) {
    fo_error error = NULL;
    for (int32_t i = 0; job->sparse_count && i < job->tensor_count && !error; i++) {
        const fo_tensor *tensor = &job->tensors[i];
        const fo_sparse *sparse = sparse_of(job->sparse, tensor);
        if (!sparse || sparse->count == 0) continue;
        const fo_task task = {.kind = FO_SUM_ENTRIES,
                              .segment = {.layout = layout_of(job, tensor)},
                              .sparse = tensor->sparse - 1,
                              .entry_elements = sparse->count * sparse->width};
        error = job->backend->run(&job->runtime, plan, &task);
    }
    return error;
}

fo_error fo_begin(const fo_job *job) {
    const memory_map map = map_memory(job);
    schedule *work = job->host_memory;
    int64_t *cost_starts = (int64_t *)((char *)work + aligned(sizeof(schedule)));
    char *host = (char *)cost_starts + starts_bytes(job);
    char *device = job->backend->upload ? job->device_memory : host;

    int64_t *chunk_starts = (int64_t *)(host + map.chunk_starts);
    const fo_tensor *tensors =
        sort_by_layout(job, (fo_tensor *)(host + map.tensors), work->segments, chunk_starts);
    chunk_starts[0] = cost_starts[0] = 0;
    for (int32_t i = 0; i < job->tensor_count; i++) {
        chunk_starts[i + 1] = chunk_starts[i] + chunks_in(tensors[i].size, map.chunk_size);
        cost_starts[i + 1] = cost_starts[i] + tensors[i].size + TENSOR_COST;
    }
    for (int layout = 0; layout < FO_LAYOUT_COUNT; layout++) {
        fo_segment *segment = &work->segments[layout];
        segment->first_chunk = chunk_starts[segment->first_tensor];
        segment->chunk_count =
            chunk_starts[segment->first_tensor + segment->tensor_count] - segment->first_chunk;
    }
    memcpy(host + map.groups, job->groups, (size_t)job->group_count * sizeof(fo_group));
    if (job->axis_count)
        memcpy(host + map.axes, job->axes, (size_t)job->axis_count * sizeof(fo_axis));

    if (job->sparse_count)
        memcpy(host + map.sparse, job->sparse, (size_t)job->sparse_count * sizeof(fo_sparse));

    char *sums = device + map.entry_sums, *factors = device + map.factors;
    for (int32_t i = 0; map.end > map.entry_sums && i < job->tensor_count; i++) {
        fo_tensor *tensor = (fo_tensor *)(host + map.tensors) + i;
        if (tensor->sparse)
            ((fo_sparse *)(host + map.sparse))[tensor->sparse - 1].sums = tensor->data[FO_GRAD] =
                sums;
        sums += entry_sum_bytes(job, tensor);
        if (tensor->data[FO_ROW_MEANS])
            factors = attach_factors(tensor, (fo_axis *)(host + map.axes), factors);
    }

    work->plan = (fo_plan){
        .tensors = job->backend->upload ? (const fo_tensor *)(device + map.tensors) : tensors,
        .chunk_starts = (const int64_t *)(device + map.chunk_starts),
        .cost_starts = cost_starts,
        .applies = &work->applies,
        .groups = (const fo_group *)(device + map.groups),
        .axes = (const fo_axis *)(device + map.axes),
        .sparse = (const fo_sparse *)(device + map.sparse),
        .coefficients = device + map.coefficients,
        .chunk_sums = (fo_sums *)(device + map.chunk_sums),
        .tensor_sums = (fo_sums *)(device + map.tensor_sums),
        .tensor_count = job->tensor_count,
        .chunk_size = map.chunk_size,
    };
    if (!job->backend->upload) return NULL;
    const fo_error error = job->backend->upload(&job->runtime, device, host, map.uploaded);
    return error ? error : sum_entries(job, &work->plan);
}

/* Runs a task once for each layout in use, or once in all if the layout makes no difference. */
static fo_error run(const fo_job *job, fo_task_kind kind, int rule) {
    schedule *work = job->host_memory;
    work->plan.stages = job->stages;
    fo_task task = {.kind = kind, .rule = rule, .segment = {.tensor_count = job->tensor_count}};
    if (kind == FO_SUM_TENSORS || kind == FO_SUM_JOB)
        return job->backend->run(&job->runtime, &work->plan, &task);
    for (int layout = 0; layout < FO_LAYOUT_COUNT; layout++) {
        task.segment = work->segments[layout];
        const bool per_chunk = FO_BIT(kind) & FO_CHUNK_TASKS;
        if ((per_chunk ? task.segment.chunk_count : task.segment.tensor_count) == 0) continue;
        const fo_error error = job->backend->run(&job->runtime, &work->plan, &task);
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

fo_error fo_measure_gradients(const fo_job *job) {
    return run_all(job, FO_BIT(FO_PREPARE) | FO_BIT(FO_MEASURE) | FO_BIT(FO_SUM_TENSORS),
                   FO_RULE_norm);
}

fo_error fo_total_norm(const fo_job *job, double *norm) {
    ((schedule *)job->host_memory)->plan.norm = norm;
    return run(job, FO_SUM_JOB, FO_RULE_norm);
}

double *fo_tensor_sums(const fo_job *job) {
    static_assert(sizeof(fo_sums) == FO_SUMS * sizeof(double),
                  "the API says how many sums there are");
    return &((const schedule *)job->host_memory)->plan.tensor_sums->first;
}

fo_error fo_prepare(const fo_job *job) {
    const fo_rule *rule = fo_rules[job->rule];
    ((schedule *)job->host_memory)->applies = job->backend->upload != NULL;
    unsigned tasks = FO_BIT(FO_PREPARE);
    if (rule->factored) tasks |= FO_FACTORING_TASKS;
    if (rule->kind != FO_ELEMENTWISE) tasks |= FO_BIT(FO_MEASURE);
    if (rule->kind == FO_MEASURING) tasks |= FO_BIT(FO_SUM_TENSORS);
    return run_all(job, tasks, job->rule);
}

bool fo_may_apply_rule(const fo_job *job) { return ((const schedule *)job->host_memory)->applies; }

fo_error fo_update(const fo_job *job) {
    const bool concludes = fo_rules[job->rule]->kind == FO_MEASURING;
    return run_all(job, (concludes ? FO_BIT(FO_CONCLUDE) : 0) | FO_BIT(FO_UPDATE), job->rule);
}
