/* The C API: one optimizer step over a list of tensors that share a device.
 *
 * The caller describes the work in an fo_job, gives it memory, and runs its phases in order:
 *
 *     fo_memory_needed, fo_begin, [fo_measure_gradients, fo_total_norm], fo_prepare, fo_update
 *
 * Nothing here allocates, synchronises or checks its arguments. */
#ifndef FUSED_OPTIM_H
#define FUSED_OPTIM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NULL on success, else a message with static lifetime. */
typedef const char *fo_error;

/* The arrays of one tensor are either all FO_F64 or any mix of the others. */
typedef enum { FO_F32, FO_F64, FO_BF16, FO_F16 } fo_format;

enum { FO_MAX_STATES = 3, FO_MAX_SCALARS = 2, FO_MAX_OPTIONS = 16 };

/* What a step may touch for one parameter: arrays with a value per element, then single numbers. */
enum {
    FO_PARAM,
    FO_GRAD,
    FO_STATE,                                  /* the rule's states */
    FO_ACCUMULATOR = FO_STATE + FO_MAX_STATES, /* sum of the gradients in this window */
    FO_AVERAGE,                                /* moving average of the parameter */
    FO_MASTER, /* for bf16, the 16 bits that make it fp32, as FO_BF16; for fp16, an fp32 copy */
    FO_ARRAYS,
    FO_STEP = FO_ARRAYS,                          /* updates so far */
    FO_SCALAR,                                    /* the rule's scalars */
    FO_WINDOW_CALLS = FO_SCALAR + FO_MAX_SCALARS, /* calls so far in this accumulation window */
    FO_WINDOW_GRADS,                              /* those of them that brought a gradient */
    FO_AVERAGE_STEP,                              /* updates of the average so far */
    FO_COUNTERS_END,
    FO_ROW_MEANS = FO_COUNTERS_END, /* of a factored tensor: dense, with a value for each row */
    FO_COLUMN_MEANS,
    FO_OPERANDS
};

/* Every rule's options start with these; its own follow. Flags are 0 or 1. A caller that counts for
 * all its tensors gives the number of this call, from 1, as FO_GIVEN_STEP. They then have no
 * counters, and the update count, the window and the average's schedule all follow from it. */
enum {
    FO_LR,
    FO_WEIGHT_DECAY,
    FO_DECOUPLED_WEIGHT_DECAY,
    FO_MAXIMIZE,
    FO_GIVEN_STEP,
    FO_COMMON_OPTIONS
};
#define FO_COMMON_OPTION_NAMES "lr, weight_decay, decoupled_weight_decay, maximize, given_step"

typedef enum {
    FO_ELEMENTWISE,
    FO_MEASURING, /* fo_prepare reads each tensor for sums that the update needs */
    FO_PROPOSING, /* fo_prepare fills its last state, scratch space that the caller then transforms
                   */
} fo_rule_kind;

/* What a gradient of zero does, with no weight decay. It decides which rows a sparse one touches.
 */
typedef enum { FO_ZERO_MATTERS, FO_ZERO_KEEPS_PARAM, FO_ZERO_KEEPS_ALL } fo_zero_grad;

/* A state or counter that exists only while an option is nonzero. */
typedef struct {
    const char *operand, *option;
} fo_condition;

/* A rule's descriptor. Lists of names are separated by ", ". */
typedef struct {
    const char *name;
    const char *options, *states, *scalars;
    fo_condition optional[FO_MAX_STATES];
    int kind; /* fo_rule_kind */
    /* Its first state is for vectors. In its place a stack of matrices has the other two, with a
     * value for each row and each column: as arrays if the matrices are 1 x 1, else as FO_ROW_MEANS
     * and FO_COLUMN_MEANS. The tensor's first two axes are then its columns and its rows. */
    bool factored;
    fo_zero_grad zero_grad;
    const char *zero_grad_unless; /* an option that, if nonzero, makes zeros matter */
    bool keeps_params;            /* it never writes FO_PARAM */
} fo_rule;

extern const fo_rule *const fo_rules[];
extern const int fo_rule_count;

/* One dimension of a tensor whose arrays are not all dense in one order. Strides count elements. */
typedef struct {
    int64_t size;
    int64_t stride[FO_ARRAYS];
} fo_axis;

/* int8 state is rows of 128 codes followed by a scale for each block of 8. */
enum { FO_COMPACT_BLOCK = 8, FO_COMPACT_ROW = 128, FO_COMPACT_ROW_BYTES = 144 };

/* A row-sparse gradient. Its tensor's FO_GRAD is any address but NULL, and has the format of the
 * sums of repeated rows: FO_F32 or FO_F64. With int8 state, `width` is a multiple of 8. */
typedef struct {
    const void *values;   /* `count` x `width`, dense */
    const int64_t *rows;  /* ascending, and all in range */
    const int64_t *order; /* which values belong to each of those */
    int64_t count, width;
    fo_format format;
    fo_zero_grad zero_grad;
    void *sums; /* the library's own */
} fo_sparse;

/* One parameter. Operands that it lacks are NULL; single numbers are FO_F32 or FO_F64. */
typedef struct {
    void *data[FO_OPERANDS];
    int64_t size;
    int32_t group;
    int32_t first_axis; /* its axes in the job's list, innermost first */
    int32_t sparse;     /* 1 + its place in the job's list, or 0 */
    uint8_t axis_count;
    uint8_t compact; /* a bit for each state that is int8; its format is then FO_BF16 */
    uint8_t strided; /* a bit for each array that must be addressed through the axes */
    uint8_t arrays;  /* a bit for each array that it has */
    uint8_t format[FO_OPERANDS];
} fo_tensor;

/* Hyperparameters. An option with a source is read from that device address when the step runs. */
typedef struct {
    double value[FO_MAX_OPTIONS];
    const void *source[FO_MAX_OPTIONS];
    uint8_t source_format[FO_MAX_OPTIONS];
} fo_group;

/* What happens around the rule; all zero means nothing. Pointers are device addresses. */
typedef struct {
    const float *grad_scale; /* gradients are divided by this, and written back */
    const float *found_inf;  /* nonzero: the call changes nothing */
    /* The norm that fo_total_norm gave, over all jobs. The next five fields need it. */
    const double *grad_norm;
    double *last_grad_norm; /* receives it, unless the call only accumulates */
    double max_grad_norm;   /* gradients are scaled by min(1, max_grad_norm / (norm + norm_eps)) */
    double norm_eps;
    bool skip_nonfinite;
    bool clip_each_tensor;    /* by its own norm */
    bool keep_grads;          /* unscaled gradients are not written back */
    bool stochastic_rounding; /* of parameters */
    bool ema_every_call;      /* calls that only accumulate advance the average too */
    int32_t accumulation_steps;
    int32_t ema_overwrite_every;
    double max_grad_value;
    double ema_decay;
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
    int32_t tensor_count, group_count, axis_count, sparse_count;
    const fo_tensor *tensors;
    const fo_group *groups;
    const fo_axis *axes;
    const fo_sparse *sparse;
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
/* Takes each tensor's sums for the gradients that the step would apply. */
fo_error fo_measure_gradients(const fo_job *job);
/* Writes the L2 norm that those sums add up to, to a device address. */
fo_error fo_total_norm(const fo_job *job, double *norm);
/* The device address of the sums that fo_measure_gradients or fo_prepare took: FO_SUMS doubles for
 * each tensor. For shards of larger tensors, the caller now adds them across the shards, except for
 * the last of each, where it takes the largest. */
enum { FO_SUMS = 4 };
double *fo_tensor_sums(const fo_job *job);
/* Decides what the step does to each tensor, advances its counters, and takes the sums that the
 * rule needs. LAMB may store its new state here. */
fo_error fo_prepare(const fo_job *job);
/* After fo_prepare: false if the host can see that no tensor takes the rule in this call. */
bool fo_may_apply_rule(const fo_job *job);
/* The pass that writes the parameters, and all other arrays. */
fo_error fo_update(const fo_job *job);

#ifdef __cplusplus
}
#endif
#endif
