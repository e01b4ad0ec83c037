/* Lays out a job's memory, and fills its tables. */
#include "core/schedule.h"

#include "core/layouts.h"
#include "core/matrices.h"

/* What a CPU thread spends on starting a tensor, in elements. */
enum { TENSOR_COST = 64 };
/* A CPU reads factors by whole vecs, and so past their end. */
enum { WIDEST_VEC_BYTES = 64 };

/* Byte offsets from the start of the tables. Only those before `uploaded` are filled by the host.
 */
typedef struct {
    size_t tensors, chunk_starts, groups, axes, sparse, scales, uploaded;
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

static inline int64_t work_size(const fo_job *job, const fo_tensor *tensor) {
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
    return sparse && job->backend->sums_entries_first
               ? scratch_bytes(tensor, sparse->count * sparse->width)
               : 0;
}

static bool has_rows(const fo_job *job) { return fo_rules[job->rule]->traits & FO_ROW_STATE; }

static size_t factor_bytes(const fo_job *job) {
    size_t bytes = 0;
    for (int32_t i = 0; has_row_tasks(job) && i < job->tensor_count; i++) {
        fo_tensor tensor = job->tensors[i];
        if (tensor.form != FO_MATRICES) continue;
        tensor.size = work_size(job, &tensor);
        const fo_matrices m = matrices_of(job->axes, &tensor);
        bytes += scratch_bytes(&tensor, row_scratch_size(&tensor, &m)) +
                 scratch_bytes(&tensor, has_columns(&tensor) ? column_scratch_size(&m) : 0);
    }
    return bytes ? bytes + WIDEST_VEC_BYTES : 0;
}

/* Gives a tensor its factors as more arrays, spread along its rows and its columns. */
static char *attach_factors(const fo_job *job, fo_tensor *tensor, fo_axis *all_axes,
                            char *scratch) {
    const fo_matrices m = matrices_of(all_axes, tensor);
    fo_axis *axes = all_axes + tensor->first_axis;
    for (int array = FO_ROW_FACTORS; factor_arrays(tensor) & FO_BIT(array); array++) {
        const bool of_rows = array == FO_ROW_FACTORS;
        tensor->data[array] = scratch;
        tensor->format[array] = tensor->format[FO_PARAM] == FO_F64 ? FO_F64 : FO_F32;
        tensor->arrays |= FO_BIT(array);
        tensor->strided |= FO_BIT(array);
        if (has_row_tasks(job))
            scratch += scratch_bytes(tensor, of_rows ? row_scratch_size(tensor, &m)
                                                     : column_scratch_size(&m));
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
    const bool sums = fo_rules[job->rule]->kind != FO_ELEMENTWISE || needs_norm(&job->stages);
    map.chunk_starts = aligned(tensors * sizeof(fo_tensor));
    map.groups = map.chunk_starts + starts_bytes(job);
    map.axes = map.groups + aligned((size_t)job->group_count * sizeof(fo_group));
    map.sparse = map.axes + aligned((size_t)job->axis_count * sizeof(fo_axis));
    map.scales = map.sparse + aligned((size_t)job->sparse_count * sizeof(fo_sparse));
    map.uploaded = map.scales + aligned((size_t)job->scales_count * sizeof(fo_scales));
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
    if (job->backend->has_own_memory) return (fo_memory){header + map.uploaded, map.end};
    return (fo_memory){header + map.end, 0};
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
    if (in_order && !job->backend->has_own_memory && !has_rows(job) && !job->sparse_count)
        return job->tensors;
    for (int32_t i = 0; i < job->tensor_count; i++) {
        fo_tensor *place = &sorted[next[layouts[i]]++];
        *place = job->tensors[i];
        place->size = work_size(job, place);
    }
    return sorted;
}

void fo_make_schedule(const fo_job *job) {
    const memory_map map = map_memory(job);
    schedule *work = job->host_memory;
    int64_t *cost_starts = (int64_t *)((char *)work + aligned(sizeof(schedule)));
    char *host = (char *)cost_starts + starts_bytes(job);
    char *device = job->backend->has_own_memory ? job->device_memory : host;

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
    if (job->scales_count)
        memcpy(host + map.scales, job->scales, (size_t)job->scales_count * sizeof(fo_scales));
    if (job->sparse_count)
        memcpy(host + map.sparse, job->sparse, (size_t)job->sparse_count * sizeof(fo_sparse));

    char *sums = device + map.entry_sums, *factors = device + map.factors;
    for (int32_t i = 0; (has_rows(job) || map.end > map.entry_sums) && i < job->tensor_count; i++) {
        fo_tensor *tensor = (fo_tensor *)(host + map.tensors) + i;
        if (tensor->sparse)
            ((fo_sparse *)(host + map.sparse))[tensor->sparse - 1].sums = tensor->data[FO_GRAD] =
                sums;
        sums += entry_sum_bytes(job, tensor);
        if (tensor->form == FO_MATRICES)
            factors = attach_factors(job, tensor, (fo_axis *)(host + map.axes), factors);
    }

    work->plan = (fo_plan){
        .tensors =
            job->backend->has_own_memory ? (const fo_tensor *)(device + map.tensors) : tensors,
        .chunk_starts = (const int64_t *)(device + map.chunk_starts),
        .cost_starts = cost_starts,
        .applies = &work->applies,
        .groups = (const fo_group *)(device + map.groups),
        .axes = (const fo_axis *)(device + map.axes),
        .sparse = (const fo_sparse *)(device + map.sparse),
        .scales = (const fo_scales *)(device + map.scales),
        .coefficients = device + map.coefficients,
        .chunk_sums = (fo_sums *)(device + map.chunk_sums),
        .tensor_sums = (fo_sums *)(device + map.tensor_sums),
        .tensor_count = job->tensor_count,
        .chunk_size = map.chunk_size,
        .offloads = job->offloads,
    };
    work->has_sums = map.entry_sums > map.chunk_sums;
    work->pending = (fo_upload){device, host, job->backend->has_own_memory ? map.uploaded : 0};
}
