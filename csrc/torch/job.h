// One device's share of a step: owns the memory that the C API asks for, and runs its phases.
#pragma once

#include <c10/util/FunctionRef.h>

#include "torch/shards.h"
#include "torch/step.h"
#include "torch/table.h"

namespace fused_optim {

// An option whose value lies in a GPU's memory.
struct DeviceOption {
    size_t group, option;
    const at::Tensor *tensor;
};

// What all the jobs of one step have in common.
struct Settings {
    const Rule &rule;
    std::vector<fo_group> groups;
    std::vector<DeviceOption> device_options;
    Stages stages{};
    const Shards *shards = std::exchange(Shards::current, nullptr);
    at::Tensor grad_scale, found_inf, grad_norm; // each may be undefined
};

class Job {
  public:
    // Does everything that can fail short of a launch, and writes nothing.
    Job(const Settings &settings, const Table &table);

    // The norm of this job's gradients, as a tensor on its device.
    at::Tensor measure_gradients();
    void use_norm(const at::Tensor &norm, const at::Tensor &report_to);
    void prepare();
    void update() { run(fo_update); }
    // After prepare(): false if it is known, without waiting for a GPU, that the rule is not
    // applied.
    bool may_apply_rule() const { return fo_may_apply_rule(&job_); }

  private:
    template <typename Phase> void run(Phase phase);
    void share_sums() const;
    const void *on_device(const at::Tensor &number, at::ScalarType type);

    c10::Device device_;
    const Shards *shards_; // null if its tensors are whole
    int split_;
    fo_job job_{};
    std::vector<fo_group> groups_; // only if they differ from those of the settings
    std::unique_ptr<std::max_align_t[]> host_memory_;
    c10::DataPtr device_memory_;
    std::vector<at::Tensor> kept_;
};

// Runs a whole step on tables that have been checked. `committed` is called before the first write.
void run_jobs(const Settings &settings, c10::ArrayRef<Table *> tables,
              c10::function_ref<void()> committed);

} // namespace fused_optim
