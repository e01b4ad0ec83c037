// The op fused_optim::step: its arguments and what they mean. docs/ops.md describes them for users.
#pragma once

#include <ATen/core/Tensor.h>

#include "torch/rule.h"

namespace fused_optim {

// Positions in the op's `stages` list. Zero turns a stage off, except that a decay of zero is an
// average too: EMA_DECAY is off when negative.
enum Stage : uint8_t {
    MAX_GRAD_NORM,
    MAX_GRAD_VALUE,
    SKIP_NONFINITE,
    ACCUMULATION_STEPS,
    EMA_DECAY,
    EMA_OVERWRITE_EVERY,
    EMA_EVERY_CALL,
    NORM_EPS,
    CLIP_EACH_TENSOR,
    KEEP_GRADS,
    MASTER_WEIGHTS,
    STOCHASTIC_ROUNDING,
    STAGE_COUNT
};
constexpr std::array<const char *, STAGE_COUNT> stage_names = {
    "max_grad_norm",    "max_grad_value",      "skip_nonfinite", "accumulation_steps",
    "ema_decay",        "ema_overwrite_every", "ema_every_call", "norm_eps",
    "clip_each_tensor", "keep_grads",          "master_weights", "stochastic_rounding"};
using Stages = std::array<double, STAGE_COUNT>;

// Why a parameter is in the list.
enum Role : uint8_t {
    HAS_GRAD,
    ACCUMULATING, // no gradient in this call, but it may have had one earlier in the window
    AVERAGED,     // no gradient: only its moving average advances
};

// The operands that a parameter has in the op's `state` list, given those of its rule.
inline unsigned state_operands(const Rule &rule, unsigned of_rule, const Stages &stages,
                               int64_t role, const at::Tensor &param) {
    unsigned operands = role == AVERAGED ? 0
                        : rule.factored  ? Rule::for_rank(of_rule, param.dim())
                                         : of_rule;
    if ((stages[MASTER_WEIGHTS] != 0 || stages[STOCHASTIC_ROUNDING] != 0) &&
        (param.dtype() == at::kBFloat16 || param.dtype() == at::kHalf)) {
        if (stages[MASTER_WEIGHTS] != 0) operands |= bit(FO_MASTER);
        else if (role != AVERAGED) operands |= bit(FO_STEP); // seeds the noise
    }
    if (stages[ACCUMULATION_STEPS] > 1) {
        operands |= bit(FO_WINDOW_CALLS);
        if (role != AVERAGED) operands |= bit(FO_ACCUMULATOR) | bit(FO_WINDOW_GRADS);
    }
    if (stages[EMA_DECAY] >= 0) operands |= bit(FO_AVERAGE) | bit(FO_AVERAGE_STEP);
    constexpr unsigned counts =
        bit(FO_STEP) | bit(FO_WINDOW_CALLS) | bit(FO_WINDOW_GRADS) | bit(FO_AVERAGE_STEP);
    return operands & ~(of_rule & Rule::STEP_IS_GIVEN ? counts | Rule::STEP_IS_GIVEN : 0);
}

inline bool needs_norm(const Stages &stages) {
    return stages[MAX_GRAD_NORM] != 0 || stages[SKIP_NONFINITE] != 0;
}

// What is wrong with one entry of `params`. The caller may know a better name than its position.
struct ParameterError : c10::Error {
    ParameterError(size_t index, std::string problem, std::optional<size_t> other = {})
        : c10::Error(describe(c10::str("params[", index, "]"), problem,
                              other ? c10::str("params[", *other, "]") : ""),
                     nullptr),
          index(index), other(other), problem(std::move(problem)) {}

    static std::string describe(const std::string &name, const std::string &problem,
                                const std::string &other) {
        return c10::str("fused_optim: ", name, ": ", problem, other, ". Nothing was changed.");
    }

    size_t index;
    std::optional<size_t> other; // a second parameter, whose name completes `problem`
    std::string problem;
};

using OptionalTensor = const std::optional<at::Tensor> &;

void step(std::string_view rule, at::TensorList params, at::TensorList grads, at::TensorList state,
          at::ArrayRef<double> options, at::TensorList option_tensors,
          at::IntArrayRef option_positions, at::IntArrayRef group_sizes, at::IntArrayRef roles,
          at::ArrayRef<double> stages, OptionalTensor grad_scale, OptionalTensor found_inf,
          OptionalTensor grad_norm);

} // namespace fused_optim
