#include "torch/rule.h"

#include <algorithm>

#include <c10/util/Exception.h>

namespace fused_optim {
namespace {

std::vector<std::string> split_names(std::string_view list) {
    std::vector<std::string> names;
    while (!list.empty()) {
        const size_t end = std::min(list.find(", "), list.size());
        names.emplace_back(list.substr(0, end));
        list.remove_prefix(std::min(end + 2, list.size()));
    }
    return names;
}

int position(const auto &names, std::string_view name) {
    const auto found = std::ranges::find(names, name);
    TORCH_INTERNAL_ASSERT(found != names.end(), "a descriptor refers to the unknown name ", name);
    return static_cast<int>(found - names.begin());
}

// An option in a GPU's memory cannot be looked at without waiting, so it counts as set.
bool is_set(const fo_group &group, int option) {
    return group.value[option] != 0 || group.source[option];
}

} // namespace

Rule::Rule(int index)
    : index(index), factored(fo_rules[index]->factored),
      proposes(fo_rules[index]->kind == FO_PROPOSING), name(fo_rules[index]->name) {
    const fo_rule &rule = *fo_rules[index];
    options = split_names(std::string(FO_COMMON_OPTION_NAMES ", ") + rule.options);
    std::vector<std::string> states = split_names(rule.states);
    if (proposes) states.pop_back(); // scratch space
    std::ranges::copy(states, &keys[FO_STATE]);
    std::ranges::copy(split_names(rule.scalars ? rule.scalars : ""), &keys[FO_SCALAR]);
    keys[FO_STEP] = "step";
    for (int operand = FO_STATE; operand < FO_OPERANDS; operand++)
        if (!keys[operand].empty()) always_ |= bit(operand);
    for (const fo_condition &condition : rule.optional) {
        if (!condition.operand) continue;
        conditional_.emplace_back(position(keys, condition.operand),
                                  position(options, condition.option));
        always_ &= ~bit(conditional_.back().first);
    }
    keys[FO_ACCUMULATOR] = "accumulated_grad";
    keys[FO_WINDOW_CALLS] = "accumulated_calls";
    keys[FO_WINDOW_GRADS] = "accumulated_grad_count";
    keys[FO_MASTER] = "master_weight";
    keys[FO_AVERAGE] = "ema";
    keys[FO_AVERAGE_STEP] = "ema_step";
    if (factored) std::copy_n(&keys[FO_STATE + 1], 2, &keys[FO_ROW_MEANS]);
}

const Rule &Rule::named(std::string_view name) {
    static const std::vector<Rule> rules = [] {
        std::vector<Rule> all;
        all.reserve(fo_rule_count);
        for (int index = 0; index < fo_rule_count; index++) all.emplace_back(index);
        return all;
    }();
    const auto found = std::ranges::find(rules, name, &Rule::name);
    TORCH_CHECK(found != rules.end(), "fused_optim has no rule named '", name, "'");
    return *found;
}

unsigned Rule::operands(const fo_group &group) const {
    unsigned used = always_;
    for (const auto &[operand, option] : conditional_)
        if (is_set(group, option)) used |= bit(operand);
    return is_set(group, FO_GIVEN_STEP) ? used | STEP_IS_GIVEN : used;
}

fo_zero_grad Rule::zero_grad(const fo_group &group) const {
    const char *unless = fo_rules[index]->zero_grad_unless;
    return is_set(group, FO_WEIGHT_DECAY) || (unless && is_set(group, option_index(unless)))
               ? FO_ZERO_MATTERS
               : fo_rules[index]->zero_grad;
}

int Rule::option_index(std::string_view option) const { return position(options, option); }

} // namespace fused_optim
