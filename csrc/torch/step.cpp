// The body of fused_optim::step: checks all of its arguments, then runs the jobs.
#include "torch/step.h"

#include <algorithm>
#include <list>
#include <ranges>

#include "torch/devices.h"
#include "torch/muon.h"
#include "torch/operands.h"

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

at::Tensor optional_number(OptionalTensor tensor, std::string_view name) {
    if (!tensor || !tensor->defined()) return {};
    check_number(*tensor, name);
    return *tensor;
}

Stages read_stages(at::ArrayRef<double> values) {
    TORCH_CHECK(values.size() <= STAGE_COUNT, "fused_optim: stages has ", values.size(),
                " entries, but there are only ", int{STAGE_COUNT});
    Stages stages{};
    stages[EMA_DECAY] = -1;
    for (size_t i = 0; i < values.size(); i++) {
        const bool is_count = i == ACCUMULATION_STEPS || i == EMA_OVERWRITE_EVERY;
        TORCH_CHECK((i == EMA_DECAY ? values[i] <= 1 : values[i] >= 0) &&
                        (!is_count || values[i] <= INT32_MAX),
                    "fused_optim: ", stage_names[i], " is out of range: ", values[i]);
        stages[i] = values[i];
    }
    return stages;
}

void read_options(Settings &settings, size_t groups, at::ArrayRef<double> options,
                  at::TensorList tensors, at::IntArrayRef positions) {
    const std::vector<std::string> &names = settings.rule.options;
    const size_t each = options.size() / groups;
    TORCH_CHECK(each * groups == options.size() && each <= names.size(),
                "fused_optim: options has ", options.size(), " entries for ", groups,
                " group(s), but each takes at most ", names.size(), ": ", c10::Join(", ", names));
    settings.groups.resize(groups);
    for (size_t group = 0; group < groups; group++)
        std::ranges::copy(options.slice(group * each, each), settings.groups[group].value);

    TORCH_CHECK(tensors.size() == positions.size(), "fused_optim: option_tensors has ",
                tensors.size(), " entries, but option_positions has ", positions.size());
    for (size_t i = 0; i < tensors.size(); i++) {
        const auto position = static_cast<size_t>(positions[i]);
        TORCH_CHECK(position < options.size(), "fused_optim: option position ", positions[i],
                    " is out of range");
        const size_t group = position / each, option = position % each;
        check_number(tensors[i], names[option]);
        if (tensors[i].is_cpu()) {
            settings.groups[group].value[option] = tensors[i].item<double>();
        } else {
            settings.groups[group].source[option] = tensors[i].const_data_ptr();
            settings.device_options.push_back({group, option, &tensors[i]});
        }
    }
}

// Checks that the lists agree in length, and gives each group's states and counters.
std::vector<unsigned> check_lengths(const Settings &settings, at::TensorList list, size_t grads,
                                    size_t states, at::IntArrayRef group_sizes,
                                    at::IntArrayRef roles) {
    const size_t params = list.size();
    TORCH_CHECK(roles.empty() || roles.size() == params, "fused_optim: params has ", params,
                " entries, but roles has ", roles.size());
    std::vector<unsigned> of_rule;
    size_t counted = 0, wanted_grads = 0, wanted_states = 0;
    for (const int64_t size : group_sizes) {
        TORCH_CHECK(size >= 0 && static_cast<size_t>(size) <= params - counted,
                    "fused_optim: group_sizes ", group_sizes, " do not add up to the ", params,
                    " entries of params");
        of_rule.push_back(settings.rule.operands(settings.groups[of_rule.size()]));
        for (const size_t end = counted + size; counted < end; counted++) {
            const int64_t role = roles.empty() ? int64_t{HAS_GRAD} : roles[counted];
            TORCH_CHECK(role >= HAS_GRAD && role <= AVERAGED, "fused_optim: ", role,
                        " is not a role");
            wanted_grads += role == HAS_GRAD;
            if (!list[counted].defined()) throw ParameterError(counted, "it is not a tensor");
            wanted_states += __builtin_popcount(state_operands(
                settings.rule, of_rule.back(), settings.stages, role, list[counted]));
        }
    }
    TORCH_CHECK(counted == params, "fused_optim: group_sizes ", group_sizes,
                " do not add up to the ", params, " entries of params");
    TORCH_CHECK(grads == wanted_grads, "fused_optim: grads has ", grads, " entries, but the ",
                params, " entries of params need ", wanted_grads);
    TORCH_CHECK(states == wanted_states, "fused_optim: state has ", states, " entries, but the ",
                params, " entries of params need ", wanted_states);
    return of_rule;
}

// Hands out a list's tensors in turn. With thousands of them a step mostly waits for their
// scattered objects, so those of later ones are fetched meanwhile.
class Reader {
  public:
    explicit Reader(at::TensorList list) : next_(list.begin()), end_(list.end()) {}

    const at::Tensor *take() {
        if (end_ - next_ > 2 * AHEAD) {
            const char *impl =
                reinterpret_cast<const char *>(next_[2 * AHEAD].unsafeGetTensorImpl());
            for (size_t line = 0; line < sizeof(c10::TensorImpl); line += 64)
                __builtin_prefetch(impl + line);
            const c10::StorageImpl *storage =
                next_[AHEAD].unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
            __builtin_prefetch(storage);
            __builtin_prefetch(reinterpret_cast<const char *>(storage) + 64);
        }
        return next_++;
    }

  private:
    static constexpr ptrdiff_t AHEAD = 6;
    const at::Tensor *next_, *end_;
};

// A table for each device and way of sharding, or for each batch of matrices if the rule multiplies
// them.
class Tables {
  public:
    explicit Tables(size_t params) : params_(params) {}

    Table &of(const at::Tensor &param, size_t index, int split, std::optional<Batch> batch) {
        const c10::Device device = param.device();
        for (Table *table : all | std::views::reverse)
            if (table->device == device && table->split == split && table->batch == batch &&
                (!batch || (!split && table->tensors.size() < batch_limit(device, param.numel()))))
                return *table;
        backend_for(device); // throws if there is none
        Table &table = tables_.emplace_back();
        table.device = device;
        table.split = split;
        table.batch = batch;
        table.tensors.reserve(batch ? 0 : params_ - index);
        table.positions.reserve(batch ? 0 : params_ - index);
        all.push_back(&table);
        return table;
    }

    c10::SmallVector<Table *, 2> all;

  private:
    size_t params_;
    std::list<Table> tables_;
};

std::optional<Batch> batch_of(const at::Tensor &param, size_t index, size_t group) {
    if (param.dim() != 2 || param.layout() != at::kStrided)
        throw ParameterError(
            index, c10::str("Muon takes only dense matrices, but its shape is ", param.sizes()));

    return Batch{param.size(0), param.size(1), group, param.stride(0) < param.stride(1),
                 param.scalar_type() == at::kDouble};
}

} // namespace

void step(std::string_view rule, at::TensorList params, at::TensorList grads, at::TensorList state,
          at::ArrayRef<double> options, at::TensorList option_tensors,
          at::IntArrayRef option_positions, at::IntArrayRef group_sizes, at::IntArrayRef roles,
          at::ArrayRef<double> stages, OptionalTensor grad_scale, OptionalTensor found_inf,
          OptionalTensor grad_norm) {
    const auto everything = static_cast<int64_t>(params.size());
    if (group_sizes.empty()) group_sizes = at::IntArrayRef(&everything, 1);
    Settings settings{.rule = Rule::named(rule),
                      .stages = read_stages(stages),
                      .grad_scale = optional_number(grad_scale, "grad_scale"),
                      .found_inf = optional_number(found_inf, "found_inf"),
                      .grad_norm = optional_number(grad_norm, "grad_norm")};
    const bool reports_norm = settings.grad_norm.defined();
    TORCH_CHECK(!reports_norm || settings.grad_norm.scalar_type() == at::kDouble,
                "fused_optim: grad_norm must be float64");
    read_options(settings, group_sizes.size(), options, option_tensors, option_positions);
    const std::vector<unsigned> of_rule =
        check_lengths(settings, params, grads.size(), state.size(), group_sizes, roles);
    if (params.empty()) return;

    const bool keeps_grads = !settings.grad_scale.defined() || settings.stages[KEEP_GRADS] != 0;
    const bool keeps_params = fo_rules[settings.rule.index]->keeps_params;
    TORCH_CHECK(!keeps_params || stages.empty(), "fused_optim: the rule '", rule,
                "' takes no stages");
    Describer describer(settings,
                        ~((keeps_grads ? bit(FO_GRAD) : 0) | (keeps_params ? bit(FO_PARAM) : 0)),
                        params.size());
    Tables tables(params.size());
    Reader param_reader(params), grad_reader(grads), state_reader(state);
    size_t index = 0;
    for (size_t group = 0; group < group_sizes.size(); group++) {
        for (const size_t end = index + group_sizes[group]; index < end; index++) {
            const int64_t role = roles.empty() ? int64_t{HAS_GRAD} : roles[index];
            const unsigned states =
                state_operands(settings.rule, of_rule[group], settings.stages, role, params[index]);
            Operands operands; // NOLINT(*-member-init): only what is present is read
            operands.present = states | bit(FO_PARAM) | (role == HAS_GRAD ? bit(FO_GRAD) : 0);
            operands.tensor[FO_PARAM] = param_reader.take();
            if (role == HAS_GRAD) operands.tensor[FO_GRAD] = grad_reader.take();
            for (unsigned rest = states; rest; rest &= rest - 1)
                operands.tensor[__builtin_ctz(rest)] = state_reader.take();
            const int split = settings.shards ? settings.shards->split_of(index) : 0;
            if (split && settings.rule.factored)
                throw ParameterError(index, "Adafactor cannot step a sharded parameter");
            // An empty shard still takes part in gathering its matrix.
            const bool batched =
                settings.rule.proposes && role != AVERAGED && (split || params[index].numel() > 0);
            Table &table =
                tables.of(params[index], index, split,
                          batched ? batch_of(params[index], index, group) : std::nullopt);
            describer.add(index, static_cast<int32_t>(group), operands, table);
        }
    }
    describer.check_overlap(tables.all);
    TORCH_CHECK(!reports_norm ||
                    std::ranges::count(tables.all, settings.grad_norm.device(), &Table::device),
                "fused_optim: grad_norm must be on the device of a parameter");

    run_jobs(settings, tables.all, [&] { describer.bump_versions(); });
    describer.write_back();
    if (reports_norm && !settings.grad_norm.is_inference())
        settings.grad_norm.unsafeGetTensorImpl()->bump_version();
}

} // namespace fused_optim
