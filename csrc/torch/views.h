// Shows a call's tensors to the C API as views of memory that is really there.
#pragma once

#include "torch/call.h"

namespace fused_optim {

class Views {
  public:
    explicit Views(const Call &call) : call_(call), next_(call.tensors.data()) {
        changed_.reserve(call.tensors.size());
    }

    // Parameters are asked for in order. These are the services of the same names.
    const at::Tensor &next_param() const { return *next_; }
    void describe(int32_t position, unsigned written, fo_param &param);
    void make_dense(int operand, fo_view &view);
    void commit() const;
    // Call once the kernels have run or are queued.
    void write_back() const;

  private:
    const at::Tensor &take();
    void show(const at::Tensor &tensor, int operand, bool written, fo_view &view);
    void *address(const at::Tensor &tensor, int operand, bool written, int64_t span);
    [[gnu::noinline]] void show_unusual(const at::Tensor &tensor, int operand, fo_param &param);
    [[gnu::noinline]] void reach_across(const at::Tensor &tensor, int operand) const;
    const at::Tensor &stand_in(const at::Tensor &tensor, at::Tensor plain, bool written);
    template <typename... Parts>
    [[noreturn, gnu::noinline, gnu::cold]] void fail(int operand, const Parts &...parts) const;

    struct StandIn {
        at::Tensor original, plain; // the first is undefined unless it is to be written back
    };

    const Call &call_;
    const at::Tensor *next_;
    int32_t position_ = 0;
    unsigned written_ = 0;
    std::array<const at::Tensor *, FO_VIEWS> current_{};
    fo_entries entries_{};
    std::vector<c10::TensorImpl *> changed_;
    std::list<StandIn> stand_ins_;
    std::vector<at::Tensor> values_to_unscale_; // of sparse gradients
};

} // namespace fused_optim
