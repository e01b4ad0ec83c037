// A rule's descriptor, in the form that the glue asks questions of.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "fused_optim/fused_optim.h"

namespace fused_optim {

constexpr unsigned bit(int operand) { return 1U << operand; }

class Rule {
  public:
    explicit Rule(int index);
    static const Rule &named(std::string_view name);

    static constexpr unsigned STEP_IS_GIVEN = bit(FO_OPERANDS);
    // The states and counters that it keeps under these options, a bit for each operand, and that.
    unsigned operands(const fo_group &group) const;
    // Those of a factored rule that a parameter with so many dimensions has.
    static unsigned for_rank(unsigned operands, int64_t dims) {
        return operands & ~(dims < 2 ? bit(FO_STATE + 1) | bit(FO_STATE + 2) : bit(FO_STATE));
    }
    fo_zero_grad zero_grad(const fo_group &group) const;
    int option_index(std::string_view option) const;

    int index;
    bool factored, proposes;
    std::string name;
    std::vector<std::string> options;
    std::array<std::string, FO_OPERANDS>
        keys; // in optimizer.state; empty if it has no such operand

  private:
    unsigned always_ = 0;
    std::vector<std::pair<int, int>> conditional_; // operand, option
};

} // namespace fused_optim
