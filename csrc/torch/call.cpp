#include "torch/call.h"

#include "torch/services.h"

namespace fused_optim {
namespace {

void check_number(const at::Tensor &tensor, std::string_view name) {
    TORCH_CHECK(tensor.defined() && tensor.numel() == 1 && !tensor.is_complex() &&
                    tensor.layout() == at::kStrided && !tensor.is_neg(),
                "fused_optim: ", name, " must be a dense tensor of one real number");
    TORCH_CHECK((tensor.is_cpu() || tensor.is_cuda()) &&
                    tensor.storage().nbytes() >= (tensor.storage_offset() + 1) * tensor.itemsize(),
                "fused_optim: ", name, " has no memory on a CPU or a CUDA device");
}

const at::Tensor *optional_number(const std::optional<at::Tensor> &tensor, std::string_view name) {
    if (!tensor || !tensor->defined()) return nullptr;
    check_number(*tensor, name);
    return &*tensor;
}

} // namespace

int rule_named(const std::string &name) {
    const int rule = fo_find_rule(name.c_str());
    TORCH_CHECK(rule >= 0, "fused_optim has no rule named '", name, "'");
    return rule;
}

Call::Call()
    : stages(), name_of([](size_t position) { return c10::str("params[", position, "]"); }) {
    for (size_t i = 0; i < stages.size(); i++) stages[i] = fo_settings[i].off;
}

void Call::set_option(fo_step_group &group, int option, const at::Tensor &tensor) {
    check_number(tensor, fo_option_name(fo_rules[group.rule], option));
    if (tensor.is_cpu()) group.options.value[option] = tensor.item<double>();
    else set_source(group, option, tensor);
}

void Call::set_source(fo_step_group &group, int option, const at::Tensor &tensor) {
    check_number(tensor, fo_option_name(fo_rules[group.rule], option));
    group.options.source[option] = &option_tensors_.emplace_back(tensor);
    group.options.source_format[option] = tensor.scalar_type() == at::kFloat ? FO_F32 : FO_F64;
}

void Call::refuse(const fo_problem &problem) const {
    const std::string text =
        c10::str("fused_optim: ", problem.param < 0 ? "" : name_of(problem.param) + ": ",
                 problem.text, problem.other < 0 ? "" : name_of(problem.other),
                 problem.kind == FO_FAILED ? "" : ". Nothing was changed.");
    if (problem.kind == FO_OVERLAP) throw OverlapError(text);
    TORCH_CHECK_VALUE(problem.kind != FO_BAD_OPTION, text);
    TORCH_CHECK(false, text);
}

void Call::run() {
    const at::Tensor *norm = optional_number(grad_norm, "grad_norm");
    TORCH_CHECK(!norm || norm->scalar_type() == at::kDouble,
                "fused_optim: grad_norm must be float64");
    Services services(*this);
    fo_description description{
        .groups = groups.data(),
        .home = home ? services.device(*home) : nullptr,
        .group_count = static_cast<int32_t>(groups.size()),
        .param_count = static_cast<int32_t>(params.size()),
        .grad_scale = optional_number(grad_scale, "grad_scale"),
        .found_inf = optional_number(found_inf, "found_inf"),
        .grad_norm = norm ? norm->mutable_data_ptr<double>() : nullptr,
        .norm_device = norm ? services.device(norm->device()) : nullptr,
        .only_accumulates = only_accumulates,
        .spans_ranks = ranks && ranks->shares_totals,
        .services = &Services::table,
        .context = &services,
    };
    std::ranges::copy(stages, description.stages);
    if (params.empty() && !description.spans_ranks && !home) return;
    fo_step(&description);
    services.views.write_back();
    if (norm && !norm->is_inference()) norm->unsafeGetTensorImpl()->bump_version();
}

} // namespace fused_optim
