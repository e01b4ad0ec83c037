// What a step needs to know when some of its parameters are one rank's shards of larger tensors.
#pragma once

#include <ATen/core/Tensor.h>

namespace fused_optim {

// Parameters are known by their position in the op's `params`. Every rank must make the same calls.
class Shards {
  public:
    // Those of the op call that this thread is about to make, or null. They are not an argument of
    // the op, because a schema has no type for a device mesh.
    static inline thread_local const Shards *current = nullptr;

    Shards() = default;
    Shards(const Shards &) = delete;
    Shards &operator=(const Shards &) = delete;
    virtual ~Shards() = default;

    // Equal for parameters that are split over the same ranks; 0 for one that is whole.
    virtual int split_of(size_t param) const = 0;
    virtual std::pair<int64_t, int64_t> whole_matrix_shape(size_t param) const = 0;
    // Turns each row of sums over a shard, as in fo_tensor_sums, into that of the whole tensor.
    virtual void share_sums(int split, const at::Tensor &sums) const = 0;
    virtual at::Tensor gather(size_t param, const at::Tensor &shard) const = 0;
    virtual at::Tensor shard_of(size_t param, const at::Tensor &whole) const = 0;
};

} // namespace fused_optim
