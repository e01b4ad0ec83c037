// Checks tensors and describes them for the C API. Nothing that passes can lead a kernel astray.
#pragma once

#include <list>

#include "torch/job.h"
#include "torch/overlap.h"
#include "torch/sparse.h"

namespace fused_optim {

// One parameter's tensors, by operand.
struct Operands {
    unsigned present;
    std::array<const at::Tensor *, FO_OPERANDS> tensor;
};

class Describer {
  public:
    // `written` has a bit for each operand that the step may write.
    Describer(const Settings &settings, unsigned written, size_t count)
        : settings_(settings), rule_(settings.rule), written_(written), overlap_(rule_, written) {
        changed_.reserve(4 * count);
    }

    // Appends params[index] to a table. Stand-ins take their places in `operands`.
    void add(size_t index, int32_t group, Operands &operands, Table &table);
    // The checks that need every parameter.
    void check_overlap(c10::ArrayRef<Table *> tables) const { overlap_.check(tables); }
    void bump_versions() const;
    // Call once the kernels have run or are queued.
    void write_back() const;

  private:
    [[gnu::noinline]] const at::Tensor *readable(const at::Tensor &tensor, int operand,
                                                 const at::Tensor &param);
    [[gnu::noinline]] void check_array(const at::Tensor &tensor, int operand,
                                       const at::Tensor &param, at::IntArrayRef shape) const;
    void check_number(const at::Tensor &tensor, int operand) const;
    void *address(const at::Tensor &tensor, int operand, int64_t span);
    [[gnu::noinline]] void add_axes(const Operands &operands, fo_tensor &entry, Table &table,
                                    bool row_by_row) const;
    void add_means(Operands &operands, fo_tensor &entry, const Table &table);
    [[gnu::noinline]] void add_unusual(Operands &operands, fo_tensor &entry, Table &table);
    void add_compact(const at::Tensor &tensor, int operand, const at::Tensor &param,
                     fo_tensor &entry);
    void add_sparse(Operands &operands, fo_tensor &entry, Table &table);
    void check_device(const at::Tensor &tensor, int operand, const Table &table) const;
    template <typename... Parts>
    [[noreturn, gnu::noinline, gnu::cold]] void fail(int operand, const Parts &...parts) const {
        throw ParameterError(index_, c10::str(operand_name(rule_, operand), " ", parts...));
    }

    struct StandIn {
        at::Tensor original, plain;
        bool written;
    };

    const Settings &settings_;
    const Rule &rule_;
    unsigned written_;
    size_t index_ = 0;
    OverlapCheck overlap_;
    std::vector<c10::TensorImpl *> changed_;
    std::list<StandIn> stand_ins_;
    std::vector<SparseGradient> sparse_;
    std::vector<at::Tensor> sparse_values_; // as the user has them
};

} // namespace fused_optim
