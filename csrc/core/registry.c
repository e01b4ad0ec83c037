/* The rules' descriptors, and what they have in common. */
#define FO_DEFINE_DESCRIPTORS
#include "rules/list.h"

#define X(rule) &rule##_rule,
const fo_rule *const fo_rules[] = {FO_RULES(X)};
#undef X

const int fo_rule_count = FO_RULE_COUNT;

int fo_find_rule(const char *name) {
    int index = FO_RULE_COUNT - 1;
    while (index >= 0 && strcmp(fo_rules[index]->name, name) != 0) index--;
    return index;
}

static const char *if_named(const char *name) { return name && *name ? name : NULL; }

const char *fo_option_name(const fo_rule *rule, int option) {
    static const char *const common[FO_COMMON_OPTIONS] = {
        "lr", "weight_decay", "decoupled_weight_decay", "maximize", "given_step"};
    if (option < FO_COMMON_OPTIONS) return common[option];
    return option < FO_MAX_OPTIONS ? if_named(rule->options[option - FO_COMMON_OPTIONS]) : NULL;
}

const char *fo_operand_key(const fo_rule *rule, int operand) {
    static const char *const common[FO_OPERANDS] = {
        [FO_ACCUMULATOR] = "accumulated_grad",   [FO_AVERAGE] = "ema",
        [FO_MASTER] = "master_weight",           [FO_STEP] = "step",
        [FO_WINDOW_CALLS] = "accumulated_calls", [FO_WINDOW_GRADS] = "accumulated_grad_count",
        [FO_AVERAGE_STEP] = "ema_step"};
    if (operand >= FO_SCALES)
        return if_named(rule->states[operand - FO_SCALES]) ? rule->scales[operand - FO_SCALES]
                                                           : NULL;
    if (operand >= FO_SCALAR && operand < FO_WINDOW_CALLS)
        return rule->scalars[operand - FO_SCALAR];
    if (operand < FO_STATE || operand >= FO_ACCUMULATOR) return common[operand];
    const char *const *key = &rule->states[operand - FO_STATE];
    return rule->kind == FO_EXTERNAL_DIRECTION && !if_named(key[2]) ? NULL : if_named(*key);
}

fo_state_traits fo_operand_traits(const fo_rule *rule, int operand) {
    if (operand < FO_ACCUMULATOR || operand >= FO_ARRAYS) return rule->operand[operand];
    /* These take many small additions. */
    return (fo_state_traits){.least_precision = FO_32_BITS,
                             .starts_as_param = operand != FO_ACCUMULATOR};
}
