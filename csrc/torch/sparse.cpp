#include "torch/sparse.h"

#include <algorithm>

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/util/accumulate.h>

#include "cuda/sort.h"
#include "torch/devices.h"

namespace fused_optim {
namespace {

// What is wrong with the first index that is out of range, if one is.
std::string check_range(const at::Tensor &indices, at::IntArrayRef sizes) {
    const int64_t count = indices.size(1);
    for (int64_t dim = 0; dim < indices.size(0); dim++) {
        const at::IntArrayRef all(indices.const_data_ptr<int64_t>() + dim * count, count);
        const auto *bad =
            std::ranges::find_if(all, [&](int64_t i) { return i < 0 || i >= sizes[dim]; });
        if (bad != all.end())
            return c10::str("has the index ", *bad, ", which is out of range for dimension ", dim,
                            " of size ", sizes[dim]);
    }
    return {};
}

// The rows in ascending order, and the entry that each came from. Repeats keep their order.
std::tuple<at::Tensor, at::Tensor> sorted_rows(const at::Tensor &indices, at::IntArrayRef sizes) {
    const int64_t dims = indices.size(0), count = indices.size(1);
#ifdef FO_WITH_CUDA
    if (indices.is_cuda() && indices.numel() > 0) {
        const c10::DeviceGuard guard(indices.device());
        fo_sort sort{runtime_for(indices.device()).cuda_stream, dims, count, sizes.data(),
                     indices.const_data_ptr<int64_t>()};
        int64_t size = 0;
        fo_error error = fo_cuda_sort_size(&sort, &size);
        const at::Tensor memory = indices.new_empty({size});
        sort.memory = memory.mutable_data_ptr<int64_t>();
        if (!error) error = fo_cuda_sort(&sort);
        TORCH_CHECK(!error, "fused_optim: a launch on ", indices.device(), " failed: ", error);
        return {memory.as_strided({count}, {1}, 0), memory.as_strided({count}, {1}, count)};
    }
#endif
    at::Tensor rows = dims == 0 ? at::zeros({count}, indices.options()) : indices[0];
    for (int64_t dim = 1; dim < dims; dim++) rows = indices[dim].add(rows, sizes[dim]);
    return rows.sort(/*stable=*/std::optional(true), 0);
}

} // namespace

SparseGradient sort_entries(const at::Tensor &grad, std::string &problem) {
    const c10::NoGradGuard no_grad;
    const at::Tensor indices = grad._indices().contiguous(), values = grad._values();
    const int64_t dims = grad.sparse_dim(), count = grad._nnz();
    const at::IntArrayRef row_shape = grad.sizes().slice(dims);
    if (indices.sizes() != at::IntArrayRef({dims, count}) || values.sizes().slice(1) != row_shape ||
        values.size(0) != count)
        problem = "has indices and values that do not go with its shape";
    else if (grad.is_cpu()) problem = check_range(indices, grad.sizes());
    if (!problem.empty()) return {};
    auto [rows, order] = sorted_rows(indices, grad.sizes());
    return {values.contiguous().alias(), rows, order, c10::multiply_integers(row_shape)};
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
