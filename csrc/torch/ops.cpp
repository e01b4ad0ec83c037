// torch.ops.fused_optim.step: reads its flat arguments into a Call. docs/ops.md describes them.
#include <bit>

#include <torch/library.h>

#include "torch/call.h"

namespace fused_optim {
namespace {

using Names = c10::ArrayRef<std::string>;
using OptionalNames = const std::optional<std::vector<std::string>> &;
using OptionalTensor = const std::optional<at::Tensor> &;

// The number below `end` that has this name.
int named(const std::string &name, const fo_rule *rule, int end,
          const char *(*name_of)(const fo_rule *, int)) {
    for (int i = 0; i < end; i++)
        if (const char *known = name_of(rule, i); known && *known == name[0] && name == known)
            return i;
    TORCH_CHECK(false, "fused_optim: the rule '", rule->name, "' has no '", name, "'");
}

void read_options(Call &call, at::ArrayRef<double> options, Names names, at::TensorList tensors,
                  at::IntArrayRef positions) {
    const size_t each = options.size() / call.groups.size();
    const auto option_at = [&](size_t position) {
        const fo_rule *rule = fo_rules[call.groups[position / each].rule];
        if (!names.empty())
            return named(names[position % each], rule, FO_MAX_OPTIONS, fo_option_name);
        const auto option = static_cast<int>(position % each);
        TORCH_CHECK(fo_option_name(rule, option), "fused_optim: options has ", each,
                    " entries for a group, but the rule '", rule->name, "' takes only ", option);
        return option;
    };
    TORCH_CHECK(each * call.groups.size() == options.size() &&
                    (names.empty() || names.size() == each),
                "fused_optim: options has ", options.size(), " entries for ", call.groups.size(),
                " group(s) and ", names.size(), " option_names");
    for (size_t i = 0; i < options.size(); i++)
        call.groups[i / each].options.value[option_at(i)] = options[i];
    TORCH_CHECK(tensors.size() == positions.size(), "fused_optim: option_tensors has ",
                tensors.size(), " entries, but option_positions has ", positions.size());
    for (size_t i = 0; i < tensors.size(); i++) {
        const auto position = static_cast<size_t>(positions[i]);
        TORCH_CHECK(position < options.size(), "fused_optim: option position ", positions[i],
                    " is out of range");
        call.set_option(call.groups[position / each], option_at(position), tensors[i]);
    }
}

void read_params(Call &call, at::TensorList params, at::IntArrayRef group_sizes,
                 at::IntArrayRef roles) {
    TORCH_CHECK(roles.empty() || roles.size() == params.size(), "fused_optim: params has ",
                params.size(), " entries, but roles has ", roles.size());
    size_t left = params.size();
    bool fit = true;
    for (const size_t size : group_sizes) fit &= size <= std::exchange(left, left - size);
    TORCH_CHECK(fit && !left, "fused_optim: group_sizes ", group_sizes, " do not add up to the ",
                params.size(), " entries of params");
    call.params.reserve(params.size());
    for (size_t group = 0, i = 0; group < group_sizes.size(); group++) {
        const fo_operand_sets sets = fo_group_operands(call.stages.data(), &call.groups[group]);
        for (const size_t end = i + group_sizes[group]; i < end; i++) {
            const int64_t role = roles.empty() ? int64_t{FO_HAS_GRAD} : roles[i];
            TORCH_CHECK(role >= FO_HAS_GRAD && role <= FO_AVERAGED, "fused_optim: ", role,
                        " is not a role");
            TORCH_CHECK(params[i].defined(), "fused_optim: params[", i, "]: it is not a tensor");
            call.params.push_back({static_cast<int32_t>(group),
                                   Call::operands_of(sets, static_cast<int>(role), params[i])});
        }
    }
}

void read_tensors(Call &call, at::TensorList params, at::TensorList grads, at::TensorList state,
                  Names keys) {
    constexpr unsigned states = ~(bit(FO_STATE) - 1);
    size_t wanted_grads = 0, wanted_states = 0;
    for (const Call::Param &param : call.params) {
        wanted_grads += (param.operands & bit(FO_GRAD)) != 0;
        wanted_states += keys.empty() ? std::popcount(param.operands & states) : keys.size();
    }
    const size_t codes =
        keys.empty() ? std::ranges::count(state, at::kChar, &at::Tensor::scalar_type) : 0;
    wanted_states += codes;
    TORCH_CHECK(grads.size() == wanted_grads, "fused_optim: grads has ", grads.size(),
                " entries, but the ", params.size(), " entries of params need ", wanted_grads);
    TORCH_CHECK(state.size() == wanted_states, "fused_optim: state has ", state.size(),
                " entries, but the ", params.size(), " entries of params need ", wanted_states,
                codes ? ". Each int8 state is followed by its scales. One of storage format 1 has "
                        "none: convert it with an optimizer's load_state_dict."
                      : "");
    const fo_rule *rule = fo_rules[call.groups[0].rule];
    std::array<const at::Tensor *, FO_VIEWS> columns{};
    for (size_t i = 0; i < keys.size(); i++)
        columns[named(keys[i], rule, FO_VIEWS, fo_operand_key)] = state.data() + i * params.size();
    call.tensors.reserve(params.size() + grads.size() + state.size());
    const at::Tensor *grad = grads.data(), *next = state.data();
    for (size_t i = 0; i < params.size(); i++) {
        call.borrow(params[i]);
        if (call.params[i].operands & bit(FO_GRAD)) call.borrow(*grad++);
        for (unsigned rest = call.params[i].operands & states; rest; rest &= rest - 1) {
            for (int operand = std::countr_zero(rest); operand;
                 operand = scales_of(operand, call.tensors.back())) {
                TORCH_CHECK(keys.empty() || columns[operand], "fused_optim: state_keys lacks '",
                            fo_operand_key(rule, operand), "'");
                call.borrow(keys.empty() ? *next++ : columns[operand][i]);
            }
        }
    }
}

void step(std::string_view rule, at::TensorList params, at::TensorList grads, at::TensorList state,
          at::ArrayRef<double> options, at::TensorList option_tensors,
          at::IntArrayRef option_positions, at::IntArrayRef group_sizes, at::IntArrayRef roles,
          at::ArrayRef<double> stages, OptionalTensor grad_scale, OptionalTensor found_inf,
          OptionalTensor grad_norm, OptionalNames option_names, OptionalNames state_keys,
          OptionalNames setting_names) {
    const auto listed = [](OptionalNames names) { return names ? Names(*names) : Names(); };
    const Names stage_names = listed(setting_names);
    const auto everything = static_cast<int64_t>(params.size());
    if (group_sizes.empty()) group_sizes = at::IntArrayRef(&everything, 1);
    Call call;
    fo_step_group group{.rule = rule_named(std::string(rule))};
    TORCH_CHECK(!fo_first_carried(fo_rules[group.rule]->traits), "fused_optim: the rule '", rule,
                "' keeps numbers for a whole group, which the op has no place for. Use its class.");
    TORCH_CHECK(stage_names.empty() ? stages.size() <= FO_SETTING_COUNT
                                    : stages.size() == stage_names.size(),
                "fused_optim: stages has ", stages.size(), " entries, but there are ",
                stage_names.empty() ? size_t{FO_SETTING_COUNT} : stage_names.size(), " names");
    const auto setting_name = [](const fo_rule *, int i) { return fo_settings[i].name; };
    for (size_t i = 0; i < stages.size(); i++) {
        const size_t at = stage_names.empty() ? i
                                              : named(stage_names[i], fo_rules[group.rule],
                                                      FO_SETTING_COUNT, setting_name);
        (at < FO_STAGE_COUNT ? call.stages[at] : group.storage[at - FO_STAGE_COUNT]) = stages[i];
    }
    call.groups.assign(group_sizes.size(), group);
    call.grad_scale = grad_scale;
    call.found_inf = found_inf;
    call.grad_norm = grad_norm;
    read_options(call, options, listed(option_names), option_tensors, option_positions);
    read_params(call, params, group_sizes, roles);
    read_tensors(call, params, grads, state, listed(state_keys));
    call.run();
}

// The fake implementation: the op returns nothing, so there is nothing to make. One meta tensor is
// enough to send a call here, so a call with real parameters goes on to the real checks.
void step_on_meta(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    const size_t arguments = op.schema().arguments().size();
    if (std::ranges::all_of(torch::jit::peek(*stack, 1, arguments).toTensorVector(),
                            &at::Tensor::is_meta))
        torch::jit::drop(*stack, arguments);
    else op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

} // namespace

TORCH_LIBRARY(fused_optim, library) {
    // `-> *` tells TorchScript that the tensors in a list are written, and not just the list.
    // Without it a call is dropped as dead code.
    library.def("step(str rule, Tensor(a! -> *)[] params, Tensor(b! -> *)[] grads, "
                "Tensor(c! -> *)[] state, float[] options, Tensor[] option_tensors, "
                "int[] option_positions=[], int[] group_sizes=[], int[] roles=[], "
                "float[] stages=[], Tensor? grad_scale=None, Tensor? found_inf=None, "
                "Tensor(d!)? grad_norm=None, str[]? option_names=None, str[]? state_keys=None, "
                "str[]? stage_names=None) -> ()",
                {at::Tag::pt2_compliant_tag});
    using Key = c10::DispatchKey;
    library.impl("step", Key::CompositeExplicitAutograd, TORCH_FN(step));
    library.impl("step", Key::Meta, torch::CppFunction::makeFromBoxedFunction<step_on_meta>());
    // It updates in place outside autograd, and sees to lazy conjugation and negation itself.
    for (const Key key : {Key::Autograd, Key::ADInplaceOrView, Key::Conjugate, Key::Negative})
        library.impl("step", key, torch::CppFunction::makeFallthrough());
}

} // namespace fused_optim
