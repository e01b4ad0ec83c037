// One step on torch's tensors. The walk and the op both fill this in, and it describes the step to
// the C API.
#pragma once

#include <list>

#include <ATen/core/Tensor.h>

#include "fused_optim/fused_optim.h"

namespace fused_optim {

constexpr unsigned bit(int operand) { return 1U << operand; }

constexpr bool is_counter(int operand) { return operand >= FO_ARRAYS && operand < FO_SCALES; }

// The operand that holds the scales of this one, or 0 if it has none.
inline int scales_of(int operand, const at::Tensor &tensor) {
    const bool has = tensor.dtype() == at::kChar && operand >= FO_STATE && operand < FO_ACCUMULATOR;
    return has ? FO_SCALES + operand - FO_STATE : 0;
}

inline void prefetch(const at::Tensor &tensor) {
    const char *impl = reinterpret_cast<const char *>(tensor.unsafeGetTensorImpl());
    for (size_t line = 0; line < sizeof(c10::TensorImpl); line += 64)
        __builtin_prefetch(impl + line);
    __builtin_prefetch(impl + sizeof(c10::TensorImpl) - 1); // it need not begin a line
}

// Whether it is in the host's memory, and a GPU can step it there.
inline bool is_offloaded(const at::Tensor &tensor) {
    return tensor.defined() && tensor.is_cpu() && (tensor.numel() == 0 || tensor.is_pinned());
}

// The other ranks, for a step on shards. Parameters are known by their position in the call, and
// every rank must make the same calls.
class Ranks {
  public:
    virtual ~Ranks() = default;
    // On rows of fo_sums, as fo_services.share_sums.
    virtual void share_sums(int split, const at::Tensor &sums) const = 0;
    // Each row of these tensors is a matrix, or a shard of one.
    virtual at::Tensor gather(const fo_shards &how, const at::Tensor &shards) const = 0;
    virtual void scatter(const fo_shards &how, const at::Tensor &shards,
                         const at::Tensor &whole) const = 0;

    std::vector<int> splits;
    std::vector<std::pair<unsigned, int>>
        cuts; // of each split: fo_param's sharded_dims and split_ranks
    std::optional<std::vector<bool>> counted;
    bool shares_totals = false;
};

struct OverlapError : c10::Error {
    explicit OverlapError(std::string text) : c10::Error(std::move(text), nullptr) {}
};

int rule_named(const std::string &name);

class Call {
  public:
    Call();
    Call(const Call &) = delete;
    Call &operator=(const Call &) = delete;
    ~Call() {
        for (at::Tensor &tensor : tensors) tensor.unsafeReleaseTensorImpl();
    }

    // Taking a reference to a tensor that Python owns calls back into the interpreter, which would
    // cost more than the rest of the walk. So the caller keeps these alive.
    [[gnu::always_inline]] void borrow(const at::Tensor &tensor) {
        using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
        tensors.emplace_back(Pointer::reclaim(tensor.unsafeGetTensorImpl()));
    }
    // A tensor on a GPU is read there, when the step runs.
    void set_option(fo_step_group &group, int option, const at::Tensor &tensor);
    // Any tensor is, with this.
    void set_source(fo_step_group &group, int option, const at::Tensor &tensor);
    static unsigned operands_of(const fo_operand_sets &sets, int role, const at::Tensor &param) {
        return fo_param_operands(
            &sets, role, param.dtype() == at::kBFloat16 || param.dtype() == at::kHalf, param.dim());
    }

    void run();
    [[noreturn]] void refuse(const fo_problem &problem) const;

    struct Param {
        int32_t group;
        unsigned operands;
        const int64_t *whole_sizes; // for a shard
    };
    std::array<double, FO_STAGE_COUNT> stages;
    c10::SmallVector<fo_step_group, 2> groups;
    std::vector<Param> params;
    std::vector<at::Tensor> tensors; // borrowed: all operands in turn, each followed by its scales
    std::optional<at::Tensor> grad_scale, found_inf, grad_norm;
    std::optional<c10::Device> home; // of carried options
    const Ranks *ranks = nullptr;
    bool only_accumulates = false;
    std::list<std::vector<double>> lists; // that the groups point to
    std::function<std::string(size_t)> name_of;

  private:
    std::list<at::Tensor> option_tensors_;
};

} // namespace fused_optim
