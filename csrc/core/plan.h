/* A job as its back end sees it: tables in the device's memory, and the tasks that run over them.
 */
#pragma once

#include "core/symmetric.h"
#include "formats/table.h"
#include "rules/sums.h"

/* Room for one tensor's coefficients in any layout. */
enum { FO_COEFFICIENT_BYTES = 192 };

/* Small enough to pass to every kernel by value. */
typedef struct {
    const fo_tensor *tensors;    /* sorted by layout */
    const int64_t *chunk_starts; /* chunks before each tensor, then their total */
    const int64_t *cost_starts;  /* likewise in elements, for sharing work among CPU threads */
    const fo_group *groups;
    const fo_axis *axes;
    const fo_sparse *sparse;
    const fo_scales *scales;
    char *coefficients;
    fo_sums *chunk_sums, *tensor_sums;
    fo_sums *total; /* FO_SUM_JOB's results */
    double *norm;
    bool *applies; /* in host memory; a back end that prepares there says if any tensor takes the
                      rule */
    fo_stages stages;
    int32_t tensor_count, chunk_size;
    bool offloads;
} fo_plan;

/* The tensors of one layout. */
typedef struct {
    int64_t first_chunk, chunk_count;
    int32_t first_tensor, tensor_count;
    int32_t layout;
} fo_segment;

typedef enum {
    FO_SUM_ENTRIES, /* per sparse gradient, if the back end sums them first: values -> sums */
    FO_PREPARE,     /* per tensor: counters and options -> coefficients */
    FO_SUM_SQUARES, /* per chunk, like the next three: the steps that factor a tensor */
    FO_FINISH_ROWS,
    FO_SUM_BANDS,
    FO_FINISH_COLUMNS,
    FO_MEASURE,     /* per chunk: arrays -> chunk_sums */
    FO_SUM_TENSORS, /* per tensor: chunk_sums -> tensor_sums */
    FO_SUM_JOB,     /* once: tensor_sums -> total and norm */
    FO_CONCLUDE,    /* per tensor: tensor_sums -> coefficients */
    FO_UPDATE,      /* per chunk: arrays -> arrays */
    FO_CARRY,       /* per tensor: its group's carried options -> the same */
} fo_task_kind;

/* Tables that the device must have before a task runs. */
typedef struct {
    void *to;
    const void *from;
    size_t bytes;
} fo_upload;

typedef struct {
    fo_upload upload; /* empty, except in a job's first task */
    fo_task_kind kind;
    int32_t rule;
    fo_segment segment;
    int32_t sparse;         /* for FO_SUM_ENTRIES: which gradient, */
    int64_t entry_elements; /* and how many values it has */
} fo_task;

#define FO_FACTORING_TASKS                                                    \
    (FO_BIT(FO_SUM_SQUARES) | FO_BIT(FO_FINISH_ROWS) | FO_BIT(FO_SUM_BANDS) | \
     FO_BIT(FO_FINISH_COLUMNS))
#define FO_CHUNK_TASKS (FO_FACTORING_TASKS | FO_BIT(FO_MEASURE) | FO_BIT(FO_UPDATE))

struct fo_backend {
    int32_t (*chunk_size)(int64_t total_elements);
    bool has_own_memory;     /* tables are uploaded, and the host cannot see what was decided */
    bool sums_entries_first; /* of a sparse gradient, in a task of its own */
    bool loads_factors;      /* those of rows and columns need no tiles */
    bool updates_by_rows;    /* FO_UPDATE sums the squares of rows itself, if needs_one_row */
    fo_error (*run)(const fo_runtime *runtime, const fo_plan *plan, const fo_task *task);
    fo_error (*mirror)(const fo_runtime *runtime, const fo_mirror *work);
    /* For products. A symmetric one with at least two strips of rows computes only its upper ones.
     */
    int32_t strip_rows;
    int64_t batch_elements;
};

/* For a rule with FO_ROW_STATE: whether a row's update depends on no other row. */
static inline bool needs_one_row(const fo_rule *rule) {
    return rule->kind == FO_ELEMENTWISE && !(rule->traits & FO_COLUMN_STATE);
}

/* The tensor that holds `position`: the last in the segment that starts at or before it. An empty
 * tensor starts where the next one does, so it is never chosen. */
FO_INLINE int32_t find_tensor(const int64_t *starts, const fo_segment *segment, int64_t position) {
    int32_t low = segment->first_tensor, count = segment->tensor_count;
    while (count > 1) {
        const int32_t half = count / 2;
        if (starts[low + half] <= position) low += half;
        count -= half;
    }
    return low;
}

FO_INLINE const fo_sparse *sparse_of(const fo_sparse *list, const fo_tensor *tensor) {
    return tensor->sparse ? &list[tensor->sparse - 1] : NULL;
}

/* Whether a tensor's chunks run over its gradient's entries, and not over all its elements. Its
 * `size` in a plan is then that of the entries. */
FO_INLINE bool covers_only_rows(const fo_tensor *tensor, const fo_sparse *sparse) {
    return sparse && sparse->zero_grad == FO_ZERO_KEEPS_ALL && !sparse->splits_rows &&
           !(tensor->arrays & (FO_BIT(FO_ACCUMULATOR) | FO_BIT(FO_AVERAGE)));
}

/* The share of member `member` of `members` in one of the FO_SUM tasks' totals. Every total adds
 * fixed parts in a fixed order. */
FO_INLINE fo_sums gather_sums(const fo_plan *plan, fo_task_kind kind, int32_t tensor, int member,
                              int members) {
    const bool whole_job = kind == FO_SUM_JOB;
    const fo_sums *parts = whole_job ? plan->tensor_sums : plan->chunk_sums;
    const int64_t begin = whole_job ? 0 : plan->chunk_starts[tensor];
    const int64_t end = whole_job ? plan->tensor_count : plan->chunk_starts[tensor + 1];
    fo_sums total = sums_zero();
    FO_OVERLAP_LOADS
    for (int64_t part = begin + member; part < end; part += members) sums_add(&total, parts[part]);
    return total;
}

FO_INLINE void store_sums(const fo_plan *plan, fo_task_kind kind, int32_t tensor, fo_sums total) {
    if (kind != FO_SUM_JOB) plan->tensor_sums[tensor] = total;
    if (kind == FO_SUM_JOB && plan->total) *plan->total = total;
    if (kind == FO_SUM_JOB && plan->norm) *plan->norm = sums_norm(&total);
}
