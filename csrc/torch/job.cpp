#include "torch/job.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>

#include "torch/devices.h"
#include "torch/muon.h"

namespace fused_optim {
namespace {

// A copy to the CPU has to be waited for; one to a GPU is ordered by its stream.
at::Tensor moved(const at::Tensor &tensor, c10::Device device, at::ScalarType type) {
    if (tensor.device() == device && tensor.scalar_type() == type) return tensor;
    return tensor.detach().to(device, type, /*non_blocking=*/!device.is_cpu());
}

at::Tensor combined_norm(std::vector<at::Tensor> norms) {
    if (norms.size() == 1) return norms[0];
    for (at::Tensor &norm : norms) norm = moved(norm, norms[0].device(), at::kDouble);
    return at::linalg_vector_norm(at::stack(norms));
}

} // namespace

const void *Job::on_device(const at::Tensor &number, at::ScalarType type) {
    return number.defined() ? kept_.emplace_back(moved(number, device_, type)).const_data_ptr()
                            : nullptr;
}

template <typename Phase> void Job::run(Phase phase) {
    const c10::OptionalDeviceGuard guard(device_.is_cpu() ? std::nullopt : std::optional(device_));
    const fo_error error = phase(&job_);
    TORCH_CHECK(!error, "fused_optim: a launch on ", device_, " failed: ", error);
}

Job::Job(const Settings &settings, const Table &table)
    : device_(table.device), shards_(table.split ? settings.shards : nullptr), split_(table.split) {
    if (!settings.device_options.empty() || !table.overrides.empty()) groups_ = settings.groups;
    for (const auto &[option, value] : table.overrides)
        groups_[table.tensors[0].group].value[option] = value;
    for (const auto &[group, option, tensor] : settings.device_options) {
        const bool single = tensor->scalar_type() == at::kFloat;
        groups_[group].source[option] = on_device(*tensor, single ? at::kFloat : at::kDouble);
        groups_[group].source_format[option] = single ? FO_F32 : FO_F64;
    }
    const Stages &stages = settings.stages;
    job_ = {
        .backend = backend_for(device_),
        .runtime = runtime_for(device_),
        .rule = settings.rule.index,
        .tensor_count = static_cast<int32_t>(table.tensors.size()),
        .group_count = static_cast<int32_t>(settings.groups.size()),
        .axis_count = static_cast<int32_t>(table.axes.size()),
        .sparse_count = static_cast<int32_t>(table.sparse.size()),
        .tensors = table.tensors.data(),
        .groups = (groups_.empty() ? settings.groups : groups_).data(),
        .axes = table.axes.data(),
        .sparse = table.sparse.data(),
        .stages =
            {
                .grad_scale =
                    static_cast<const float *>(on_device(settings.grad_scale, at::kFloat)),
                .found_inf = static_cast<const float *>(on_device(settings.found_inf, at::kFloat)),
                .max_grad_norm = stages[MAX_GRAD_NORM],
                .norm_eps = stages[NORM_EPS],
                .skip_nonfinite = stages[SKIP_NONFINITE] != 0,
                .clip_each_tensor = stages[CLIP_EACH_TENSOR] != 0,
                .keep_grads = stages[KEEP_GRADS] != 0,
                .stochastic_rounding =
                    stages[STOCHASTIC_ROUNDING] != 0 && stages[MASTER_WEIGHTS] == 0,
                .ema_every_call = stages[EMA_EVERY_CALL] != 0,
                .accumulation_steps = static_cast<int32_t>(stages[ACCUMULATION_STEPS]),
                .ema_overwrite_every = static_cast<int32_t>(stages[EMA_OVERWRITE_EVERY]),
                .max_grad_value = stages[MAX_GRAD_VALUE],
                .ema_decay = stages[EMA_DECAY],
            },
    };
    const fo_memory memory = fo_memory_needed(&job_);
    host_memory_ = std::make_unique_for_overwrite<std::max_align_t[]>(
        memory.host_bytes / sizeof(std::max_align_t) + 1);
    job_.host_memory = host_memory_.get();
    // Torch's allocator hands freed memory only to later work on the same stream, and keeps what a
    // CUDA graph has captured, so this may be dropped while the kernels are still queued.
    if (memory.device_bytes) device_memory_ = allocate(device_, memory.device_bytes);
    job_.device_memory = device_memory_.mutable_get();
    run(fo_begin);
}

void Job::share_sums() const {
    if (shards_)
        shards_->share_sums(split_,
                            at::from_blob(fo_tensor_sums(&job_), {job_.tensor_count, FO_SUMS},
                                          at::device(device_).dtype(at::kDouble)));
}

void Job::prepare() {
    run(fo_prepare);
    if (fo_rules[job_.rule]->kind == FO_MEASURING) share_sums();
}

at::Tensor Job::measure_gradients() {
    at::Tensor norm = at::empty({}, at::device(device_).dtype(at::kDouble));
    run(fo_measure_gradients);
    share_sums();
    run([&](const fo_job *job) { return fo_total_norm(job, norm.mutable_data_ptr<double>()); });
    return norm;
}

void Job::use_norm(const at::Tensor &norm, const at::Tensor &report_to) {
    job_.stages.grad_norm = static_cast<const double *>(on_device(norm, at::kDouble));
    if (report_to.defined() && report_to.device() == device_)
        job_.stages.last_grad_norm = report_to.mutable_data_ptr<double>();
}

void run_jobs(const Settings &settings, c10::ArrayRef<Table *> tables,
              c10::function_ref<void()> committed) {
    const Orthogonaliser orthogonaliser(settings, tables);
    std::vector<Job> jobs;
    jobs.reserve(tables.size());
    for (const Table *table : tables) jobs.emplace_back(settings, *table);
    if (needs_norm(settings.stages)) {
        std::vector<at::Tensor> norms;
        norms.reserve(jobs.size());
        for (Job &job : jobs) norms.push_back(job.measure_gradients());
        const at::Tensor norm = combined_norm(std::move(norms));
        for (Job &job : jobs) job.use_norm(norm, settings.grad_norm);
    }
    committed();
    for (size_t i = 0; i < jobs.size(); i++) {
        jobs[i].prepare();
        if (tables[i]->batch && jobs[i].may_apply_rule()) orthogonaliser.run(*tables[i]);
        jobs[i].update();
    }
}

} // namespace fused_optim
