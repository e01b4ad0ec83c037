// DTensors, as the walk sees them: their local tensors, and collectives from
// fused_optim._distributed.
#pragma once

#include "torch/binding.h"
#include "torch/shards.h"

namespace fused_optim {

bool is_dtensor(py::handle tensor);

// This rank's part of a DTensor parameter's gradient or state, laid out like the parameter's own.
py::object local_tensor(py::handle tensor, py::handle param, bool is_gradient);

// Stands in Shards::current while it lives. Made and destroyed with the interpreter held.
class DTensorShards final : public Shards {
  public:
    explicit DTensorShards(const py::list &params);
    ~DTensorShards() override { current = nullptr; }

    int split_of(size_t param) const override { return splits_[param]; }
    std::pair<int64_t, int64_t> whole_matrix_shape(size_t param) const override;
    void share_sums(int split, const at::Tensor &sums) const override;
    at::Tensor gather(size_t param, const at::Tensor &shard) const override;
    at::Tensor shard_of(size_t param, const at::Tensor &whole) const override;

  private:
    py::object helper_;
    std::vector<int> splits_;
};

} // namespace fused_optim
