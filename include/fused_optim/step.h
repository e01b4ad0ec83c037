/* A whole step, described once: groups, each with its rule, options and storage; parameters; and
 * stages. fo_step checks all of it before it writes anything, and runs it as jobs. What it needs
 * from outside (memory, collectives, matrix products) the caller lends it as services. */
#pragma once

#include "fused_optim/job.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The stages' positions in a description, then the storage options' in a group. */
#define FO_ENTRY(type, name, off, most) FO_STAGE_##name,
enum { FO_STAGES(FO_ENTRY) FO_STAGE_COUNT };
#undef FO_ENTRY
enum { FO_MASTER_WEIGHTS, FO_STOCHASTIC_ROUNDING, FO_STORAGE_COUNT };
enum { FO_SETTING_COUNT = (int)FO_STAGE_COUNT + (int)FO_STORAGE_COUNT };

typedef struct {
    const char *name;
    double off, most;
} fo_setting;

/* The stages, then the storage options. */
extern const fo_setting fo_settings[FO_SETTING_COUNT];

typedef struct {
    const fo_backend *backend;
    fo_runtime runtime;
    bool is_host; /* the host can read its memory */
    const char *name;
} fo_device;

typedef struct {
    const double *values;
    int32_t count;
} fo_list;
enum { FO_MAX_LISTS = 3 };

typedef struct {
    int32_t rule;
    fo_list lists[FO_MAX_LISTS]; /* options of many numbers, for the host; the rule's header names
                                    them */
    fo_group options;            /* a `source` is a handle for fo_services.fetch */
    double storage[FO_STORAGE_COUNT];
} fo_step_group;

/* Why a parameter is in a step. */
typedef enum {
    FO_HAS_GRAD,
    FO_ACCUMULATING, /* no gradient in this call, but it may have had one earlier in the window */
    FO_AVERAGED,     /* no gradient: only its moving average advances */
} fo_role;

/* Bitmasks of the operands that a group's parameters have, by what they depend on. */
typedef struct {
    unsigned of_role[FO_AVERAGED + 1];
    unsigned only_16_bits, only_vectors, only_matrices;
} fo_operand_sets;

fo_operand_sets fo_group_operands(const double *stages, const fo_step_group *group);

static inline unsigned fo_param_operands(const fo_operand_sets *sets, int role, bool has_16_bits,
                                         int64_t dims) {
    return sets->of_role[role] & ~(has_16_bits ? 0 : sets->only_16_bits) &
           ~(dims < 2 ? sets->only_matrices : sets->only_vectors);
}

/* How a tensor's elements fill its memory. */
typedef enum { FO_ROW_MAJOR, FO_PERMUTED, FO_WITH_GAPS } fo_order;

/* A tensor that its parameter's device can reach. Its memory reaches as far as its strides do. */
typedef struct {
    void *data; /* not NULL, even if it is empty */
    const int64_t *sizes, *strides;
    int64_t count;
    int32_t dims;
    uint8_t format;    /* fo_format */
    uint8_t order;     /* fo_order */
    bool is_offloaded; /* it is in pinned host memory, and its parameter on a GPU */
    bool is_complex;   /* each element is then a pair of its format */
} fo_view;

/* A sparse COO gradient. Its view has the dense shape, and the data and format of its values. */
typedef struct {
    const int64_t *indices; /* dims x count, in any order; zeros, if `dims` is 0 */
    int64_t dims, count;
} fo_entries;

typedef struct {
    const fo_device *device;
    int32_t group;          /* never less than the one before */
    unsigned operands;      /* as fo_param_operands gives them */
    fo_view view[FO_VIEWS]; /* those, and the scales of its FO_INT8 states */
    unsigned alike; /* arrays whose views are a row-major parameter's but for `data`; it may be 0 */
    const fo_entries *sparse; /* or NULL */
    int32_t split;            /* equal for shards over the same ranks; 0 for a whole tensor */
    const int64_t *whole_sizes;
    unsigned sharded_dims; /* a bit for each dimension that the split cuts */
    int32_t split_ranks;
    bool counted; /* false: another rank counts it in the totals */
} fo_param;

typedef enum { FO_BAD_TENSOR, FO_OVERLAP, FO_BAD_OPTION, FO_FAILED } fo_problem_kind;

typedef struct {
    fo_problem_kind kind;
    int32_t param, other; /* by position, or -1. The other's name completes the text. */
    const char *text;
} fo_problem;

/* Strides count elements. */
typedef struct {
    char *data;
    int64_t rows, columns, matrix_stride, row_stride, column_stride;
} fo_matrices_view;

/* out = beta * addend + alpha * left @ right. The addend may be `out` itself. With a beta of 0, it
 * is not read. */
typedef struct {
    const fo_device *device;
    int32_t format;
    int64_t count;
    fo_matrices_view out, addend, left, right;
    double alpha, beta;
} fo_product;

/* This rank's shards of equal matrices, one after another. Every rank deals them alike. */
typedef struct {
    const fo_device *device;
    int32_t format;
    void *data;
    int64_t count, size_each, whole_size_each;
    int32_t param;     /* the position of one that they are sharded like */
    int32_t first_dim; /* of that parameter: the one that holds the rows */
    bool one_per_row;  /* they have a single column */
    int64_t turn;      /* matrices of the same split that were dealt before */
} fo_shards;

enum { FO_ALL_RANKS = -1 };

/* Each takes the description's `context`. Any may leave by longjmp or a C++ exception. */
typedef struct {
    /* Fills in the parameter at a position. Its views must last until the next call. */
    void (*describe)(void *context, int32_t position, unsigned written, fo_param *param);
    /* Replaces an operand of that parameter by a row-major copy, to be written back afterwards. */
    void (*make_dense)(void *context, int operand, fo_view *view);
    /* Does not return. Unless its kind is FO_FAILED, nothing has been written. */
    void (*refuse)(void *context, const fo_problem *problem);
    /* All checks have passed, and writing is about to begin. */
    void (*commit)(void *context);
    /* Aligned to 16 bytes, and the step's until it has finished. A NULL device is the host. */
    void *(*allocate)(void *context, const fo_device *device, size_t bytes);
    /* Makes a device the current one. */
    void (*enter)(void *context, const fo_device *device);
    /* The address, on a device, of the number that a handle stands for. */
    const void *(*fetch)(void *context, const void *handle, const fo_device *device, int format);
    void (*copy)(void *context, const fo_device *to_device, void *to, const fo_device *from_device,
                 const void *from, size_t bytes);
    /* Joins sums in place with those of the other ranks of a split, or of FO_ALL_RANKS. */
    void (*share_sums)(void *context, int32_t split, const fo_device *device, fo_sums *sums,
                       int32_t count);
    void (*multiply)(void *context, const fo_product *product);
    /* Deals the matrices out among the ranks, and gives those that this one gets, whole and dense.
     */
    void *(*gather)(void *context, const fo_shards *shards, int64_t *count);
    /* Sends those back, into the shards. */
    void (*scatter)(void *context, const fo_shards *shards, const void *whole, int64_t count);
} fo_services;

typedef struct {
    double stages[FO_STAGE_COUNT];
    fo_step_group *groups;
    /* Where carried options are advanced, or NULL to leave them. Each has a `source` there, in
     * FO_F64, or on the host may have just a `value`. The step overwrites that. With
     * FO_SUMS_OVER_ALL, only the rule's first group is written. */
    const fo_device *home;
    int32_t group_count, param_count;
    const void *grad_scale, *found_inf; /* handles, or NULL; as in fo_stages */
    double *grad_norm;                  /* if not NULL, receives the norm that a stage takes */
    const fo_device *norm_device;       /* where that lies: a parameter's, if there is one */
    bool only_accumulates;              /* as in fo_stages; it spares products */
    bool spans_ranks;                   /* totals are shared with FO_ALL_RANKS */
    const fo_services *services;
    void *context;
} fo_description;

static inline bool fo_takes_norm(const double *stages) {
    return stages[FO_STAGE_max_grad_norm] != 0 || stages[FO_STAGE_skip_nonfinite] != 0;
}

void fo_step(const fo_description *description);

#ifdef __cplusplus
}
#endif
