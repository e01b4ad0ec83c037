/* What the library says of itself: formats, operands, stages, and each rule's descriptor. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The arrays of one tensor are either all FO_F64 or any mix of the others. */
typedef enum { FO_F32, FO_F64, FO_BF16, FO_F16, FO_INT8 } fo_format;

enum { FO_MAX_STATES = 5, FO_MAX_SCALARS = 3, FO_MAX_OPTIONS = 20 };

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
    FO_OPERANDS,
    FO_SCALES = FO_OPERANDS, /* of each of the rule's states that is FO_INT8 */
    FO_VIEWS = FO_SCALES + FO_MAX_STATES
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

/* The one list of stages, which apply to a whole step: type, name, value when off, largest value.
 * The op takes them in this order. */
// clang-format off
#define FO_STAGES(X) \
    X(double, max_grad_norm, 0, INFINITY) /* scales by min(1, this / (norm + norm_eps)) */ \
    X(double, max_grad_value, 0, INFINITY) \
    X(bool, skip_nonfinite, 0, INFINITY) \
    X(int32_t, accumulation_steps, 0, INT32_MAX) \
    X(double, ema_decay, -1, 1) /* 0 is an average too */ \
    X(int32_t, ema_overwrite_every, 0, INT32_MAX) \
    X(bool, ema_every_call, 0, INFINITY) /* calls that only accumulate advance it too */ \
    X(double, norm_eps, 0, INFINITY) \
    X(bool, clip_each_tensor, 0, INFINITY) /* by its own norm */ \
    X(bool, keep_grads, 0, INFINITY) /* unscaled gradients are not written back */
// clang-format on

typedef enum {
    FO_ELEMENTWISE,
    FO_MEASURING,          /* fo_prepare reads each tensor for sums that the update needs */
    FO_EXTERNAL_DIRECTION, /* the caller turns its last state but one into its last */
} fo_rule_kind;

/* Bits of a rule's `traits`. Kernels are specialised on them. */
enum {
    /* A stack of matrices has one value of the first state for each row. With FO_COLUMN_STATE it
     * also has one of the second for each column. */
    FO_ROW_STATE = 1,
    FO_COLUMN_STATE = 2,
    FO_SUMS_OVER_ALL = 4,      /* it concludes from the sums of all its tensors, on all ranks */
    FO_ADVANCES_EARLY = 8,     /* exact state is stored while measuring, to spare the gradient */
    FO_KEEPS_PARAMS = 16,      /* it never writes FO_PARAM */
    FO_SKIPS_ABSENT_ROWS = 32, /* so a sparse gradient does not act as its dense form would */
    FO_MAY_LACK_STATE = 64,
    FO_CARRIED_SHIFT = 8,        /* from here, the byte that fo_first_carried gives */
    FO_DIVISORS_SHIFT = 16,      /* from here, a bit for each operand that the update divides by */
    FO_ONLY_MEASURED_SHIFT = 24, /* likewise for the states that the update never reads */
};

/* A rule's options from this one on are numbers of a whole group, such as a count, which each step
 * advances. It is 0 for a rule that has none. */
#define fo_first_carried(traits) ((int)((traits) >> FO_CARRIED_SHIFT & 0xFF))

/* What a gradient of zero does, with no weight decay. It decides which rows a sparse one touches.
 */
typedef enum { FO_ZERO_MATTERS, FO_ZERO_KEEPS_PARAM, FO_ZERO_KEEPS_ALL } fo_zero_grad;

typedef enum { FO_ANY_PRECISION, FO_16_BITS, FO_AS_THE_WEIGHTS, FO_32_BITS } fo_precision;
typedef enum { FO_ANY_RANK, FO_VECTORS, FO_MATRICES_OR_MORE } fo_rank;

/* How an entry of the state is made. Options are given by number, and 0 is none. */
typedef struct {
    int only_with;    /* it exists only while this option is nonzero */
    int only_without; /* or zero */
    fo_rank only_for;
    fo_precision least_precision;
    int wide_with; /* while this option is nonzero it needs FO_32_BITS */
    double start;
    const char *start_key; /* the entry of the caller's parameter group that replaces `start` */
    bool starts_as_param;
    bool per_row; /* for FO_EXTERNAL_DIRECTION: the kernels leave it to their caller */
} fo_state_traits;

/* A rule's descriptor. Unused names are empty or NULL. */
typedef struct {
    const char *name;
    const char *const *options, *const *states, *const *scales;
    const char *scalars[FO_MAX_SCALARS];
    int kind; /* fo_rule_kind */
    unsigned traits;
    fo_state_traits operand[FO_OPERANDS];
    fo_zero_grad zero_grad;
    int zero_grad_unless; /* an option that, if nonzero, makes zeros matter */
    int first_shared;     /* with FO_SUMS_OVER_ALL: from this option on, all groups must agree */
} fo_rule;

extern const fo_rule *const fo_rules[];
extern const int fo_rule_count;

/* The index in fo_rules, or -1. */
int fo_find_rule(const char *name);
/* These give NULL for what the rule lacks. An operand's key is its name in a state dict. */
const char *fo_option_name(const fo_rule *rule, int option);
const char *fo_operand_key(const fo_rule *rule, int operand);
/* For the stages' operands as well as the rule's own. */
fo_state_traits fo_operand_traits(const fo_rule *rule, int operand);

#ifdef __cplusplus
}
#endif
