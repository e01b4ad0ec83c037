// Puts a sparse COO gradient in the order that the kernels need, without summing its duplicates.
#pragma once

#include <ATen/core/Tensor.h>

namespace fused_optim {

struct SparseGradient {
    at::Tensor values;      // contiguous, in the user's order
    at::Tensor rows, order; // as in fo_sparse
    int64_t width;
};

// Sets `problem` for an index out of range. On a GPU that is a device-side assertion instead.
SparseGradient sort_entries(const at::Tensor &grad, std::string &problem);

at::Tensor dense_gradient(const at::Tensor &grad);

// What the kernels do for a dense gradient when GradScaler asks for it.
void unscale_values(const at::Tensor &values, const at::Tensor &scale, const at::Tensor &found_inf);

} // namespace fused_optim
