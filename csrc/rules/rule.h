/* What a rule is made of. A rule `name` declares
 *
 *     FO_OPTIONS(name, ...)    its hyperparameters, beyond the common ones    -> name_options
 *     FO_STATES(name, ...)     its arrays, under torch's state keys           -> name_state
 *     FO_RULE(name, ...)       the other fields of its fo_rule
 *     name_coefficients        what its update needs
 *     name_prepare             options and progress -> coefficients, in double, once per tensor
 *     name_update              the maths for one `vec` of elements
 *
 * Negation for `maximize` and both kinds of weight decay are applied before name_update.
 * A rule that needs sums over a whole tensor also declares
 *
 *     name_measure             adds one `vec` of elements to the sums; the state that it leaves is
 *                              dropped, unless `state_is_advanced`
 *     name_conclude            the finished sums -> coefficients, once per tensor
 *
 * and one that hands a whole tensor to its caller between two passes declares
 *
 *     name_propose             fills its last state, and changes nothing else */
#pragma once

#include "fused_optim/fused_optim.h"
#include "rules/sums.h"

/* How a factored rule keeps a tensor's second moment. */
typedef enum { FO_VECTOR, FO_UNIT_MATRICES, FO_MATRICES } fo_form;

/* Where one tensor stands in its training. */
typedef struct {
    double lr;
    double step;                   /* counts this update: 1 for the first */
    double scalar[FO_MAX_SCALARS]; /* stored again after prepare and conclude */
    double param_epsilon;          /* of the parameter's format */
    double state_epsilon;  /* of the first state's format if that has 16 bits or fewer, else 0 */
    unsigned divisors;     /* prepare sets a bit for each state that must never round to zero */
    double gradient_scale; /* what the stages multiply the gradient by */
    fo_form form;
    bool measures_only_grad; /* prepare may set this, if the first pass needs no other array */
    bool idle; /* prepare or conclude may set this, if the update would change nothing */
    bool single_precision;  /* of the stored scalars */
    bool state_is_advanced; /* in conclude: the update gets the new state, and no gradient */
} fo_progress;

#define FO_STATE_BIT(rule, state) FO_BIT(offsetof(rule##_state, state) / sizeof(vec))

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

#define FO_OPTIONS(rule, ...)                  \
    FO_NAMES(rule##_option_names, __VA_ARGS__) \
    typedef struct {                           \
        double __VA_ARGS__;                    \
    } rule##_options

#define FO_STATES(rule, ...)                  \
    FO_NAMES(rule##_state_names, __VA_ARGS__) \
    typedef struct {                          \
        vec __VA_ARGS__;                      \
    } rule##_state;                           \
    enum { rule##_state_count = sizeof(rule##_state) / sizeof(vec) }

#define FO_NO_STATES(rule)         \
    FO_NAMES(rule##_state_names, ) \
    typedef struct {               \
        vec unused;                \
    } rule##_state;                \
    enum { rule##_state_count = 0 }

/* Descriptors are compiled in one place only. */
#ifdef FO_DEFINE_DESCRIPTORS
#define FO_NAMES(variable, ...) static const char variable[] = #__VA_ARGS__;
#define FO_RULE(rule, ...)                                              \
    static const fo_rule rule##_rule = {.name = #rule,                  \
                                        .options = rule##_option_names, \
                                        .states = rule##_state_names,   \
                                        .kind = rule##_kind,            \
                                        __VA_ARGS__}
#else
#define FO_NAMES(variable, ...)
#define FO_RULE(rule, ...) \
    static_assert(sizeof(rule##_state) <= FO_MAX_STATES * sizeof(vec), "too many states")
#endif
