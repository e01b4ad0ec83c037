// The matrix products between Muon's two passes, on batches of equal shape.
#pragma once

#include "torch/job.h"

namespace fused_optim {

// How many matrices of this many elements share a batch. The workspace is a few times one batch.
size_t batch_limit(c10::Device device, int64_t elements);

class Orthogonaliser {
  public:
    // Checks the options, and gives each matrix its place in a workspace that batches take turns
    // in.
    Orthogonaliser(const Settings &settings, c10::ArrayRef<Table *> tables);

    // Replaces the directions that a job has proposed by their orthogonalised forms.
    void run(const Table &table) const;

  private:
    double option(const Table &table, std::string_view name) const;
    at::Tensor iterate(const Table &table, at::Tensor x, at::Tensor next, const at::Tensor &gram,
                       const at::Tensor &polynomial) const;
    at::Tensor part(const Table &table, int which) const;

    const Settings &settings_;
    std::vector<at::Tensor> workspaces_; // one for each device
};

} // namespace fused_optim
