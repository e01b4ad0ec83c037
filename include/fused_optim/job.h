/* A job: one rule over a list of tensors that share a device.
 *
 * The caller describes the work in an fo_job, gives it memory, and runs its phases in order:
 *
 *     fo_memory_needed, fo_begin, [fo_measure_gradients, fo_total_norm], fo_prepare, fo_update
 *
 * or, for a job that advances carried options, fo_carry after fo_begin.
 * Nothing here allocates, synchronises or checks its tensors. */
#pragma once

#include "fused_optim/rules.h"

#ifdef __cplusplus
extern "C" {
#endif

/* NULL on success, else a message with static lifetime. */
typedef const char *fo_error;

/* One dimension of a tensor whose arrays are not all dense in one order. Strides count elements. */
typedef struct {
    int64_t size;
    int64_t stride[FO_ARRAYS];
} fo_axis;

/* A row-sparse gradient. Its tensor's FO_GRAD is any address but NULL, and has the format of the
 * sums of repeated rows: FO_F32 or FO_F64. With int8 state, `width` is a multiple of 8. */
typedef struct {
    const void *values;   /* `count` x `width`, dense */
    const int64_t *rows;  /* ascending, and all in range */
    const int64_t *order; /* which values belong to each of those */
    int64_t count, width;
    fo_format format;
    fo_zero_grad zero_grad;
    bool splits_rows; /* of FO_MATRICES: an entry is not enough to advance their state */
    void *sums;       /* the library's own */
} fo_sparse;

/* How a tensor holds the states of a rule with FO_ROW_STATE. Vectors and 1 x 1 matrices have them
 * as ordinary arrays. FO_MATRICES have them, dense, in the last two places for states, and their
 * first two axes are their columns and their rows. */
typedef enum { FO_VECTOR, FO_UNIT_MATRICES, FO_MATRICES } fo_form;
enum { FO_STORED_ROWS = FO_ACCUMULATOR - 2, FO_STORED_COLUMNS };

/* For each FO_INT8 state of a tensor, a byte for each 8 elements. The tensor's size is a multiple
 * of that, and its codes are dense and aligned to 8 bytes. */
typedef struct {
    uint8_t *of_state[FO_MAX_STATES];
} fo_scales;

/* One parameter. Operands that it lacks are NULL; single numbers are FO_F32 or FO_F64. */
typedef struct {
    void *data[FO_OPERANDS];
    int64_t size;
    int32_t group;
    int32_t first_axis; /* its axes in the job's list, innermost first */
    int32_t sparse;     /* 1 + its place in the job's list, or 0 */
    int32_t scales;     /* its place in the job's list, if any state is `blocked` */
    uint16_t arrays;    /* a bit for each array that it has; of those, */
    uint16_t strided;   /* the ones that must be addressed through the axes, */
    uint8_t blocked;    /* and the states that are FO_INT8 */
    uint8_t axis_count;
    uint8_t form; /* fo_form */
    uint8_t format[FO_OPERANDS];
} fo_tensor;

/* Hyperparameters. An option with a source is read from that device address when the step runs. */
typedef struct {
    double value[FO_MAX_OPTIONS];
    const void *source[FO_MAX_OPTIONS];
    uint8_t source_format[FO_MAX_OPTIONS];
    bool stochastic_rounding; /* of parameters */
} fo_group;

/* Sums over a tensor, or over many. Parts add up, except that `largest` takes the largest. */
typedef struct {
    double first, second;
    double huge; /* the part of `first` that was scaled down to keep it finite */
    double largest;
} fo_sums;

/* What happens around the rule; all zero means nothing. Pointers are device addresses. */
typedef struct {
    const float *grad_scale;    /* gradients are divided by this, and written back */
    const float *found_inf;     /* nonzero: the call changes nothing */
    const double *grad_norm;    /* over all jobs, for max_grad_norm and skip_nonfinite */
    double *last_grad_norm;     /* receives it, unless the call only accumulates */
    const fo_sums *rule_totals; /* for FO_SUMS_OVER_ALL: of fo_prepare's sums, over all jobs */
    const void *window_calls;   /* for fo_carry: any tensor's FO_WINDOW_CALLS, after its update */
    uint8_t window_format;
    bool only_accumulates; /* this call ends no window */
#define FO_FIELD(type, name, off, most) type name;
    FO_STAGES(FO_FIELD)
#undef FO_FIELD
} fo_stages;

typedef void (*fo_range_function)(void *context, int64_t begin, int64_t end);

/* Where the work runs. Each back end reads the field that concerns it. */
typedef struct {
    void (*parallel_for)(int64_t count, int64_t grain, fo_range_function run, void *context);
    void *cuda_stream;
} fo_runtime;

typedef struct fo_backend fo_backend;

typedef struct {
    const fo_backend *backend;
    fo_runtime runtime;
    int32_t rule; /* index in fo_rules */
    int32_t tensor_count, group_count, axis_count, sparse_count, scales_count;
    bool offloads; /* a hint for a GPU: some arrays are in the host's memory */
    const fo_tensor *tensors;
    const fo_group *groups;
    const fo_axis *axes;
    const fo_sparse *sparse;
    const fo_scales *scales;
    fo_stages stages;
    /* Uninitialised, 16-byte aligned, of the sizes that fo_memory_needed gives. */
    void *host_memory, *device_memory;
} fo_job;

typedef struct {
    size_t host_bytes, device_bytes;
} fo_memory;

/* The CPU back end for an instruction set, or NULL if this CPU or this build lacks it. */
const fo_backend *fo_cpu_backend(const char *isa);
/* Names of the instruction sets in this build, fastest first, ending in NULL. */
extern const char *const fo_cpu_isas[];
/* Defined only in a build with CUDA. */
extern const fo_backend fo_cuda_backend;

fo_memory fo_memory_needed(const fo_job *job);
/* Cuts the tensors into chunks, and makes the tables that the device needs. */
fo_error fo_begin(const fo_job *job);
/* Takes each tensor's sums for the gradients that the step would apply. It is an error unless a
 * stage needs their norm. */
fo_error fo_measure_gradients(const fo_job *job);
/* The device address of each tensor's sums, from fo_measure_gradients or fo_prepare. For shards of
 * larger tensors, the caller now joins them across the shards. */
fo_sums *fo_tensor_sums(const fo_job *job);
/* Adds up `count` sums on the job's device. Writes their total and the L2 norm that it stands for,
 * each unless its address is NULL. */
fo_error fo_add_sums(const fo_job *job, const fo_sums *parts, int32_t count, fo_sums *total,
                     double *norm);
/* The same for the job's own sums. */
fo_error fo_total_norm(const fo_job *job, double *norm);
/* Decides what the step does to each tensor, advances its counters, and takes the sums that the
 * rule needs. A rule with FO_ADVANCES_EARLY may store its new state here. */
fo_error fo_prepare(const fo_job *job);
/* After fo_prepare: false if the host can see that no tensor takes the rule in this call. */
bool fo_may_apply_rule(const fo_job *job);
/* The pass that writes the parameters, and all other arrays. */
fo_error fo_update(const fo_job *job);
/* If this call counts as a step, advances the carried options of each tensor's group, and writes
 * them to their sources. The tensors are empty, and they and those sources are FO_F64. */
fo_error fo_carry(const fo_job *job);

#ifdef __cplusplus
}
#endif
