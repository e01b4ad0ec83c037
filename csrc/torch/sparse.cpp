#include "torch/sparse.h"

#include <algorithm>

#include <ATen/ops/_assert_async.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/util/accumulate.h>

namespace fused_optim {

SparseGradient sort_entries(const at::Tensor &grad, std::string &problem) {
    const c10::NoGradGuard no_grad;
    const at::Tensor indices = grad._indices(), values = grad._values();
    const int64_t dims = grad.sparse_dim(), count = grad._nnz();
    const at::IntArrayRef row_shape = grad.sizes().slice(dims);
    if (indices.sizes() != at::IntArrayRef({dims, count}) || values.sizes().slice(1) != row_shape ||
        values.size(0) != count) {
        problem = "has indices and values that do not go with its shape";
        return {};
    }
    at::Tensor rows = dims == 0 ? at::zeros({count}, indices.options()) : at::Tensor();
    for (int64_t dim = 0; dim < dims; dim++) {
        const int64_t size = grad.size(dim);
        at::Tensor index = indices[dim].contiguous();
        if (grad.is_cpu()) {
            const at::IntArrayRef all(index.const_data_ptr<int64_t>(), count);
            const auto *bad =
                std::ranges::find_if(all, [&](int64_t i) { return i < 0 || i >= size; });
            if (bad != all.end()) {
                problem = c10::str("has the index ", *bad, ", which is out of range for dimension ",
                                   dim, " of size ", size);
                return {};
            }
        } else if (count > 0) {
            const at::Tensor given = std::exchange(index, index.clamp(0, size - 1));
            at::_assert_async(given.eq(index).all(),
                              "fused_optim: a sparse gradient has an index out of range");
        }
        rows = dim == 0 ? index : index.add(rows, size);
    }
    // Stable, so that duplicates are added in the order given.
    auto [sorted, order] = rows.sort(/*stable=*/std::optional(true), 0);
    return {values.contiguous().alias(), sorted, order, c10::multiply_integers(row_shape)};
}

// Repeats are added in at least fp32. The values are always copied: to_dense() writes out of bounds
// for some strides of a dimension of size 1.
at::Tensor dense_gradient(const at::Tensor &grad) {
    const at::Tensor values =
        grad._values().to(c10::promoteTypes(grad.scalar_type(), at::kFloat), /*non_blocking=*/false,
                          /*copy=*/true, at::MemoryFormat::Contiguous);
    return at::_sparse_coo_tensor_unsafe(grad._indices(), values, grad.sizes(),
                                         grad.options().dtype(values.dtype()))
        .to_dense();
}

void unscale_values(const at::Tensor &values, const at::Tensor &scale,
                    const at::Tensor &found_inf) {
    const c10::NoGradGuard no_grad;
    at::Tensor factor = scale.to(values.device(), at::kDouble).reshape({}).reciprocal();
    if (found_inf.defined())
        factor = factor.masked_fill(found_inf.to(values.device()).reshape({}).ne(0), 1);
    values.mul_(factor);
}

} // namespace fused_optim
