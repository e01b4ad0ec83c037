/* What a rule is made of. A rule `name` declares
 *
 *     FO_OPTIONS(name, ...)       its hyperparameters, beyond the common ones    -> name_options
 *     FO_STATES(name, ...)        its arrays, under torch's state keys           -> name_state
 *     FO_RULE(name, traits, ...)  its traits, then the other fields of its fo_rule
 *     name_coefficients           what its update needs
 *     name_prepare                options and progress -> coefficients, in double, once per tensor
 *     name_update                 the maths for one `vec` of elements
 *
 * Negation for `maximize` and both kinds of weight decay are applied before name_update.
 * A rule that needs sums over a whole tensor, or over all of them, also declares
 *
 *     name_measure                adds one `vec` of elements to the sums; the state that it leaves
 *                                 is dropped, unless `state_is_advanced`
 *     name_conclude               the finished sums -> coefficients, once per tensor
 *
 * one with FO_ROW_STATE declares
 *
 *     name_advance_line           advances the state of a row or column, and gives the value that
 *                                 name_update sees in its place
 *
 * one with numbers for a whole group, its last options, declares
 *
 *     name_carry                  advances those by one step. name_prepare sees them as they were
 *
 * and one that hands a whole tensor to its caller between two passes declares
 *
 *     name_propose                advances its first state and fills its last but one; name_update
 * sees only the last, which the caller has made of that */
#pragma once

#include "fused_optim/job.h"
#include "rules/sums.h"

/* Where one tensor stands in its training. */
typedef struct {
    double lr;
    double step;                   /* counts this update: 1 for the first */
    double scalar[FO_MAX_SCALARS]; /* stored again after prepare and conclude */
    double param_epsilon;          /* of the parameter's format */
    double state_epsilon;  /* of the first state's format if that has 16 bits or fewer, else 0 */
    const fo_sums *totals; /* in conclude, with FO_SUMS_OVER_ALL: the sums of all tensors */
    double gradient_scale; /* what the stages multiply the gradient by */
    fo_form form;
    double decay; /* decoupled weight decay. Prepare may change it, or clear it to do its own */
    unsigned measured;  /* prepare may narrow this to the arrays that the first pass needs */
    unsigned unchanged; /* prepare may name states that the update must not store */
    bool idle;          /* prepare or conclude may set this, if the update would change nothing */
    bool ignores_param; /* prepare may set this, if the update only overwrites the parameter */
    bool single_precision;  /* of the stored scalars */
    bool state_is_advanced; /* in conclude: the update gets the new state, and no gradient */
} fo_progress;

/* One row or column of a matrix. */
typedef struct {
    bool is_column;
    vec state;
    vec mean_square;  /* of its gradients */
    vec mean_of_rows; /* for a column: of the new states of the rows */
} fo_line;

/* Torch computes with its scalars as they are stored, usually in fp32. */
FO_INLINE double as_stored(const fo_progress *at, double value) {
    return at->single_precision ? (double)(float)value : value;
}

FO_INLINE double bias_correction(double beta, double step) { return 1 - pow(beta, step); }

/* The weights of an exponential moving average. `gain` is not derived from a rounded `keep`. */
typedef struct {
    real keep, gain;
} fo_decay;

FO_INLINE fo_decay decay_by(double beta) {
    const fo_decay decay = {(real)beta, (real)(1 - beta)};
    return decay;
}

FO_INLINE vec decayed(fo_decay decay, vec average, vec sample) {
    return decay.keep * average + decay.gain * sample;
}

FO_INLINE vec decayed_square(fo_decay decay, vec average, vec sample) {
    return decay.keep * average + decay.gain * sample * sample;
}

/* Besides its struct, each of these leaves its names as strings, for the descriptor. */
#define FO_OPTIONS(rule, ...)                      \
    FO_NAMES(rule##_option_names, "", __VA_ARGS__) \
    typedef struct {                               \
        double __VA_ARGS__;                        \
    } rule##_options

#define FO_STATES(rule, ...)                             \
    FO_NAMES(rule##_state_names, "", __VA_ARGS__)        \
    FO_NAMES(rule##_scale_names, "_scales", __VA_ARGS__) \
    typedef struct {                                     \
        vec __VA_ARGS__;                                 \
    } rule##_state;                                      \
    enum { rule##_state_count = sizeof(rule##_state) / sizeof(vec) }

#define FO_NO_STATES(rule)             \
    FO_NAMES(rule##_state_names, "", ) \
    FO_NAMES(rule##_scale_names, "", ) \
    typedef struct {                   \
        vec unused;                    \
    } rule##_state;                    \
    enum { rule##_state_count = 0 }

/* For FO_RULE: an option's number, a state's operand and its bit; the traits that the update
 * divides by a state (which must not be negative, and never rounds to zero), that it does not read
 * one, and that options are carried; and a state's fo_state_traits. */
#define FO_OPTION(rule, name) (FO_COMMON_OPTIONS + offsetof(rule##_options, name) / sizeof(double))
#define FO_OPERAND(rule, state) (FO_STATE + offsetof(rule##_state, state) / sizeof(vec))
#define FO_STATE_BIT(rule, state) FO_BIT(FO_OPERAND(rule, state))
#define FO_DIVISOR(rule, state) (FO_STATE_BIT(rule, state) << FO_DIVISORS_SHIFT)
#define FO_ONLY_MEASURED(rule, state) (FO_STATE_BIT(rule, state) << FO_ONLY_MEASURED_SHIFT)
#define FO_CARRIES_FROM(rule, option) (FO_OPTION(rule, option) << FO_CARRIED_SHIFT)
#define FO_ABOUT(rule, state) .operand[FO_OPERAND(rule, state)]

/* Every kernel knows the traits. The descriptors are compiled in one place only. */
#define FO_TRAITS(rule, bits)                                                                   \
    enum { rule##_traits = (bits) };                                                            \
    static_assert(sizeof(rule##_options) <= sizeof(double[FO_MAX_OPTIONS - FO_COMMON_OPTIONS]), \
                  #rule " has too many options");                                               \
    static_assert(FO_STATE + rule##_state_count <=                                              \
                      ((bits) & FO_ROW_STATE ? (int)FO_STORED_ROWS : (int)FO_ACCUMULATOR),      \
                  #rule " has too many states");                                                \
    static_assert(!((bits) & FO_COLUMN_STATE) || ((bits) & FO_ROW_STATE), "columns need rows"); \
    static_assert(!((bits) & (FO_SUMS_OVER_ALL | FO_ADVANCES_EARLY)) ||                         \
                      (int)rule##_kind == (int)FO_MEASURING,                                    \
                  #rule " belongs in FO_MEASURING_RULES")
#ifdef FO_DEFINE_DESCRIPTORS
#define FO_QUOTED(end, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, ...)                    \
    #a end, #b end, #c end, #d end, #e end, #f end, #g end, #h end, #i end, #j end, #k end, \
        #l end, #m end, #n end, #o end
#define FO_NAMES(array, end, ...) \
    static const char *const array[] = {FO_QUOTED(end, __VA_ARGS__, , , , , , , , , , , , , , , )};
#define FO_DESCRIBE(rule, names, bits, ...)                              \
    FO_TRAITS(rule, bits);                                               \
    static const fo_rule rule##_rule = {.name = #rule,                   \
                                        .options = names##_option_names, \
                                        .states = names##_state_names,   \
                                        .scales = names##_scale_names,   \
                                        .kind = rule##_kind,             \
                                        .traits = (bits),                \
                                        __VA_ARGS__}
#else
#define FO_NAMES(array, ...)
#define FO_DESCRIBE(rule, names, bits, ...) FO_TRAITS(rule, bits)
#endif

#define FO_RULE(rule, ...) FO_DESCRIBE(rule, rule, __VA_ARGS__)

/* A rule with the options and states of another. */
#define FO_VARIANT(rule, of, ...)                   \
    typedef of##_options rule##_options;            \
    typedef of##_state rule##_state;                \
    enum { rule##_state_count = of##_state_count }; \
    FO_DESCRIBE(rule, of, __VA_ARGS__)
