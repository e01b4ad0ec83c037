/* The one list of rules. Descriptors, kernels and dispatch on every back end come from it. */
#pragma once

#include "fused_optim/job.h"
#include "lanes/compiler.h"

// clang-format off
#define FO_ELEMENTWISE_RULES(X) \
    X(sgd) \
    X(adam) \
    X(adagrad) \
    X(rmsprop) \
    X(adadelta) \
    X(adamax) \
    X(nadam) \
    X(radam) \
    X(rprop) \
    X(asgd) \
    X(lion) \
    X(ftrl) \
    X(sparse_adam) \
    X(adopt) \
    X(adan) \
    X(ademamix) \
    X(schedule_free) \
    X(rowwise_adagrad) \
    X(scale) \
    X(recode) \
    X(recode_divisor)

#define FO_MEASURING_RULES(X) \
    X(lamb) \
    X(novograd) \
    X(adafactor) \
    X(normuon) \
    X(stable_adamw) \
    X(prodigy) \
    X(cautious_adam) \
    X(cautious_lion) \
    X(cautious_adopt) \
    X(cautious_adan) \
    X(l2norm)

#define FO_EXTERNAL_RULES(X) \
    X(muon)

/* Those of the above that have FO_ROW_STATE. */
#define FO_LINE_RULES(X) \
    X(normuon) \
    X(adafactor) \
    X(rowwise_adagrad)

/* Those that have carried options. */
#define FO_CARRYING_RULES(X) \
    X(adan) \
    X(cautious_adan) \
    X(schedule_free) \
    X(stable_adamw) \
    X(prodigy)

/* Those that get loops of their own for the usual mixes of formats and stages, and how many states
 * they usually have. */
#define FO_MOST_USED_RULES(X) \
    X(adam, 2) \
    X(sgd, 1) \
    X(lion, 1) \
    X(adafactor, 2) \
    X(rowwise_adagrad, 1)

#define FO_RULES(X) FO_ELEMENTWISE_RULES(X) FO_MEASURING_RULES(X) FO_EXTERNAL_RULES(X)
/* All that have a pass before the update. The gradients' norm is taken as if for one more rule. */
#define FO_MEASURES(X) FO_MEASURING_RULES(X) FO_EXTERNAL_RULES(X) X(norm)
// clang-format on

#define X(rule) FO_RULE_##rule,
enum { FO_RULES(X) FO_RULE_COUNT, FO_RULE_norm = FO_RULE_COUNT };
#undef X

#define ELEMENTWISE(rule) rule##_kind = FO_ELEMENTWISE,
#define MEASURING(rule) rule##_kind = FO_MEASURING,
#define EXTERNAL(rule) rule##_kind = FO_EXTERNAL_DIRECTION,
enum {
    FO_ELEMENTWISE_RULES(ELEMENTWISE) FO_MEASURING_RULES(MEASURING) FO_EXTERNAL_RULES(EXTERNAL)
};
#undef ELEMENTWISE
#undef MEASURING
#undef EXTERNAL

#include "rules/adadelta.h"
#include "rules/adafactor.h"
#include "rules/adagrad.h"
#include "rules/adam.h"
#include "rules/adamax.h"
#include "rules/adan.h"
#include "rules/ademamix.h"
#include "rules/adopt.h"
#include "rules/asgd.h"
#include "rules/ftrl.h"
#include "rules/l2norm.h"
#include "rules/lamb.h"
#include "rules/lion.h"
#include "rules/muon.h"
#include "rules/nadam.h"
#include "rules/normuon.h"
#include "rules/novograd.h"
#include "rules/prodigy.h"
#include "rules/radam.h"
#include "rules/recode.h"
#include "rules/rmsprop.h"
#include "rules/rowwise_adagrad.h"
#include "rules/rprop.h"
#include "rules/scale.h"
#include "rules/schedule_free.h"
#include "rules/sgd.h"
#include "rules/sparse_adam.h"
#include "rules/stable_adamw.h"

#define X(rule) +!!(rule##_traits & FO_ROW_STATE) // NOLINT(bugprone-macro-parentheses)
static_assert(FO_RULES(X) == FO_LINE_RULES(X), "a rule with FO_ROW_STATE belongs in FO_LINE_RULES");
#undef X
#define X(rule) +!!fo_first_carried(rule##_traits) // NOLINT(bugprone-macro-parentheses)
static_assert(FO_RULES(X) == FO_CARRYING_RULES(X), "a rule that carries belongs in that list");
#undef X
