/* What the parts of fo_step share: the tables into which a step's parameters are sorted. */
#pragma once

#include "formats/table.h"
#include "fused_optim/step.h"

#define LIST(type)                                     \
    struct {                                           \
        type *items; /* NOLINT(*-macro-parentheses) */ \
        int32_t count, capacity;                       \
    }
#define RESERVE(step, list, wanted) \
    ((list).count < (list).capacity \
         ? (list).items             \
         : ((list).items =          \
                fo_grow(step, (list).items, &(list).capacity, wanted, sizeof *(list).items)))
/* The address of a new, uninitialised last item. */
#define APPEND(step, list) \
    (RESERVE(step, list, 2 * (list).count + 2), &(list).items[(list).count++])
#define EACH_BIT(index, mask)                                                        \
    for (unsigned rest_ = (mask), index; rest_ && (index = __builtin_ctz(rest_), 1); \
         rest_ &= rest_ - 1)

/* What the parameters whose directions are orthogonalised together have in common. */
typedef struct {
    const fo_step_group *group; /* of the first. NULL for a table that is no batch. */
    const int64_t *whole_sizes;
    int32_t dims, first_dim; /* of which the rows; those before it count matrices */
    int32_t format;          /* of the products */
    int64_t rows, columns;   /* of a whole matrix, before row splits */
    int64_t stack;           /* matrices in this rank's part of a parameter */
    int32_t ranks;           /* that share each matrix */
    bool exchanged, in_memory_order, transposed;
    char *directions, *moments, *iterates, *squares; /* the workspace */
} fo_batch;

/* The parameters of one job. */
typedef struct fo_table {
    struct fo_table *next, *next_open;
    const fo_device *device;
    int32_t rule, split;
    bool counted, offloads;
    bool carries;       /* its tensors only stand for groups with carried options */
    fo_batch batch;     /* for FO_EXTERNAL_DIRECTION */
    unsigned written;   /* a bit for each operand that the step may write */
    int32_t last_group; /* of the description: the one that `groups` ends with */
    LIST(fo_tensor) tensors;
    LIST(int32_t) positions; /* of each tensor in the description */
    LIST(fo_group) groups;   /* only those that its tensors use */
    LIST(fo_axis) axes;
    LIST(fo_sparse) sparse;
    LIST(fo_scales) scales;
    LIST(fo_view) moments; /* in a batch, each tensor's state for each row */
    int32_t moments_operand;
    fo_job job;
} fo_table;

/* Sorting thousands of addresses costs more than a small step. So each operand's range goes into a
 * hash, and the overlap check remembers the few sets that it last found disjoint. */
typedef struct {
    uint64_t written, read;
    bool any_strided;
} range_hashes;

static inline void hash_range(uint64_t *hash, const void *data, int64_t bytes) {
    const __uint128_t product =
        (__uint128_t)(*hash ^ (uintptr_t)data) * (0x9E3779B97F4A7C15U + 2 * (uint64_t)bytes);
    *hash = (uint64_t)product ^ (uint64_t)(product >> 64);
}

typedef struct {
    const fo_description *given;
    fo_table *tables, **end; /* in the order of their first parameters */
    fo_table *open;          /* those with room, the last one used first */
    int32_t table_count;
    range_hashes hashes;
} fo_work;

#define SERVICE(step, name, ...) \
    (step)->given->services->name((step)->given->context, ##__VA_ARGS__)

/* An option in a GPU's memory cannot be looked at without waiting, so it counts as set. */
static inline bool is_set(const fo_group *group, int option) {
    return group->value[option] != 0 || group->source[option];
}

/* tables.c */
void *fo_grow(const fo_work *step, const void *items, int32_t *capacity, int32_t wanted,
              size_t size);
fo_table *fo_add_table(fo_work *step, fo_table table);
/* With addresses on the table's device in place of handles. */
fo_group fo_fetch_options(const fo_work *step, const fo_table *table, fo_group options);
fo_table *fo_table_for(fo_work *step, int32_t position, fo_param *param, unsigned written);

/* problems.c. A text lasts as long as the step. */
__attribute__((format(printf, 2, 3))) const char *fo_text(const fo_work *step, const char *format,
                                                          ...);
const char *fo_shape_text(const fo_work *step, const int64_t *sizes, int32_t dims);
const char *fo_operand_text(const fo_work *step, int32_t rule, int operand);
_Noreturn void fo_refuse(const fo_work *step, fo_problem problem);
void fo_check_launch(const fo_work *step, const fo_device *device, fo_error error);
#define REFUSE(step, kind, position, ...) \
    fo_refuse(step, (fo_problem){kind, position, -1, fo_text(step, __VA_ARGS__)})

/* tensors.c, sparse.c, overlap.c, run.c */
void fo_add_param(fo_work *step, fo_table *table, int32_t position, fo_param *param);
fo_sparse fo_sort_entries(const fo_work *step, int32_t position, const fo_param *param);
void fo_check_overlap(const fo_work *step);
void fo_run(fo_work *step);

/* carried.c */
void fo_add_carriers(fo_work *step);
void fo_run_carriers(const fo_work *step, fo_table *table);

void fo_start_job(const fo_work *step, const fo_device *device, fo_job *job);
#define RUN(step, device, call) (SERVICE(step, enter, device), fo_check_launch(step, device, call))

/* batches.c, directions.c */
fo_batch fo_batch_of(const fo_work *step, int32_t position, const fo_param *param);
bool fo_same_batch(const fo_batch *a, const fo_batch *b);
bool fo_batch_is_full(const fo_table *table);
void fo_join_batch(fo_work *step, fo_table *table, int32_t position, fo_param *param);
void fo_place_batches(const fo_work *step);
void fo_orthogonalise(const fo_work *step, const fo_table *table);
