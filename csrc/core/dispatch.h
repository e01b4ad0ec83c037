/* Calls a rule by its number. Kernels pass a constant, so the switches fold away. */
#pragma once

#include "rules/list.h"

#define X(rule) rule##_coefficients rule;
typedef union {
    FO_RULES(X)
} rule_coefficients;
#undef X

typedef union {
    vec array[FO_MAX_STATES];
#define X(rule) rule##_state rule;
    FO_RULES(X)
#undef X
} rule_state;

typedef union {
    double array[FO_MAX_OPTIONS - FO_COMMON_OPTIONS];
#define X(rule) rule##_options rule;
    FO_RULES(X)
#undef X
} rule_options;

FO_INLINE unsigned rule_traits(int rule) {
#define X(name) \
    case FO_RULE_##name: return name##_traits;
    switch (rule) {
        FO_RULES(X)
    default: return 0;
    }
#undef X
}

FO_INLINE bool rule_has(int rule, unsigned trait) { return rule_traits(rule) & trait; }

FO_INLINE int rule_state_count(int rule) {
#define X(name) \
    case FO_RULE_##name: return name##_state_count;
    switch (rule) {
        FO_RULES(X)
    default: return 0;
    }
#undef X
}

/* The scratch array that it fills for its caller, or -1. The result comes back in the next. */
FO_INLINE int rule_scratch(int rule) {
#define X(name) \
    case FO_RULE_##name: return FO_STATE + name##_state_count - 2;
    switch (rule) {
        FO_EXTERNAL_RULES(X)
    default: return -1;
    }
#undef X
}

FO_INLINE void rule_prepare(int rule, rule_coefficients *c, const rule_options *o,
                            fo_progress *at) {
#define X(name) \
    case FO_RULE_##name: name##_prepare(&c->name, &o->name, at); break;
    switch (rule) {
        FO_RULES(X)
    default: break;
    }
#undef X
}

FO_INLINE void rule_measure(int rule, const rule_coefficients *c, vec param, vec grad,
                            rule_state *s, vec_sums *sums) {
#define X(name) \
    case FO_RULE_##name: name##_measure(&c->name, param, grad, &s->name, sums); break;
#define PROPOSE(name) \
    case FO_RULE_##name: name##_propose(&c->name, grad, &s->name, sums); break;
    switch (rule) {
        FO_MEASURING_RULES(X)
        FO_EXTERNAL_RULES(PROPOSE)
    case FO_RULE_norm: add_square(sums, grad); break;
    default: break;
    }
#undef PROPOSE
#undef X
}

FO_INLINE void rule_conclude(int rule, rule_coefficients *c, const rule_options *o, fo_progress *at,
                             const fo_sums *sums, double size) {
#define X(name) \
    case FO_RULE_##name: name##_conclude(&c->name, &o->name, at, sums, size); break;
    switch (rule) {
        FO_MEASURING_RULES(X)
    default: break;
    }
#undef X
}

FO_INLINE void rule_carry(int rule, rule_options *o, const fo_progress *at) {
#define X(name) \
    case FO_RULE_##name: name##_carry(&o->name, at); break;
    switch (rule) {
        FO_CARRYING_RULES(X)
    default: break;
    }
#undef X
}

FO_INLINE vec rule_advance_line(int rule, const rule_coefficients *c, fo_line *line) {
#define X(name) \
    case FO_RULE_##name: return name##_advance_line(&c->name, line);
    switch (rule) {
        FO_LINE_RULES(X)
    default: return line->state;
    }
#undef X
}

FO_INLINE void rule_update(int rule, const rule_coefficients *c, vec *param, vec grad,
                           rule_state *s) {
#define X(name) \
    case FO_RULE_##name: name##_update(&c->name, param, grad, &s->name); break;
    switch (rule) {
        FO_RULES(X)
    default: break;
    }
#undef X
}
