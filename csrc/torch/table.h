// The parameters of one job, as the C API takes them.
#pragma once

#include <optional>

#include <c10/core/Device.h>

#include "torch/rule.h"

namespace fused_optim {

// What the matrices that are multiplied together have in common.
struct Batch {
    int64_t rows, columns;
    size_t group;
    bool transposed, is_double;

    bool operator==(const Batch &) const = default;
};

struct Table {
    c10::Device device = c10::kCPU;
    std::vector<fo_tensor> tensors;
    std::vector<fo_axis> axes;
    std::vector<fo_sparse> sparse;
    std::vector<size_t> positions; // of each tensor in the op's `params`
    int split = 0;                 // as Shards::split_of gives it
    std::optional<Batch> batch;
    std::vector<std::pair<int, double>> overrides; // options that differ for this job
};

inline int64_t element_bytes(int format) {
    if (format == FO_F64) return 8;
    return format == FO_F32 ? 4 : 2;
}

inline int64_t compact_rows(int64_t size) { return (size + FO_COMPACT_ROW - 1) / FO_COMPACT_ROW; }

inline std::string operand_name(const Rule &rule, int operand) {
    if (operand == FO_PARAM) return "the parameter";
    return operand == FO_GRAD ? "the gradient" : "state '" + rule.keys[operand] + "'";
}

} // namespace fused_optim
