/* The rules' descriptors. */
#define FO_DEFINE_DESCRIPTORS
#include "rules/list.h"

#define X(rule) &rule##_rule,
const fo_rule *const fo_rules[] = {FO_RULES(X)};
#undef X

const int fo_rule_count = FO_RULE_COUNT;
