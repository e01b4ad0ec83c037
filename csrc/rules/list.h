/* The one list of rules. Descriptors, kernels and dispatch on every back end come from it. */
#pragma once

#include "lanes/compiler.h"

// clang-format off
#define FO_ELEMENTWISE_RULES(X) \
    X(sgd) \
    X(adam) \
    X(adagrad) \
    X(rmsprop)

/* Those with a measure and a conclude. */
#define FO_MEASURING_RULES(X)
// clang-format on

#define FO_RULES(X) FO_ELEMENTWISE_RULES(X) FO_MEASURING_RULES(X)
/* Everything with a measure. The norm of the gradients is taken as if for one more rule. */
#define FO_MEASURES(X)    \
    FO_MEASURING_RULES(X) \
    X(norm)

#define X(rule) FO_RULE_##rule,
enum { FO_RULES(X) FO_RULE_COUNT, FO_RULE_norm = FO_RULE_COUNT };
#undef X

#define X(rule) rule##_measures = 0,
enum { FO_ELEMENTWISE_RULES(X) };
#undef X
#define X(rule) rule##_measures = 1,
enum { FO_MEASURES(X) };
#undef X

#include "rules/adagrad.h"
#include "rules/adam.h"

#include "rules/rmsprop.h"
#include "rules/sgd.h"
