// What a tensor's elements are, and how they lie in memory.
#pragma once

#include <ATen/core/Tensor.h>

#include "fused_optim/fused_optim.h"

namespace fused_optim {

constexpr int NO_FORMAT = -1;

// Complex numbers are pairs of reals.
inline int format_of(at::ScalarType type) {
    switch (type) {
    case at::kFloat:
    case at::kComplexFloat: return FO_F32;
    case at::kDouble:
    case at::kComplexDouble: return FO_F64;
    case at::kBFloat16: return FO_BF16;
    case at::kHalf:
    case at::kComplexHalf: return FO_F16;
    default: return NO_FORMAT;
    }
}

inline bool same_precision_class(const at::Tensor &a, const at::Tensor &b) {
    return (format_of(a.scalar_type()) == FO_F64) == (format_of(b.scalar_type()) == FO_F64);
}

// Nearly every tensor: its elements are in its storage, as they are.
inline bool is_plain(const at::Tensor &tensor) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet lazy(
        {Key::Conjugate, Key::Negative, Key::ZeroTensor, Key::Python, Key::Functionalize});
    const c10::DispatchKeySet keys = tensor.key_set();
    return keys.has(Key::Dense) && !keys.has_any(lazy);
}

inline bool equal(at::IntArrayRef a, at::IntArrayRef b) {
    if (a.size() != b.size()) return false;
    for (size_t i = 0; i < a.size(); i++)
        if (a[i] != b[i]) return false;
    return true;
}

// Whether element i of one's memory matches element i of the other's, with no gaps.
inline bool dense_like(const at::Tensor &tensor, const at::Tensor &param) {
    return param.is_non_overlapping_and_dense() && equal(tensor.strides(), param.strides());
}

// Elements from the first to the last, gaps included.
inline int64_t span_of(const at::Tensor &tensor) {
    int64_t span = 1;
    for (int64_t dim = 0; dim < tensor.dim(); dim++)
        span += (tensor.size(dim) - 1) * tensor.stride(dim);
    return span;
}

// The address of an empty operand: never read, but not null, which would mean that it is absent.
inline void *nothing() {
    alignas(16) static char place;
    return &place;
}

} // namespace fused_optim
