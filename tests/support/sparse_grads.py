"""Makes sparse gradients."""

import torch


def sparse_grad(param, indices, dims=1):
    indices = torch.as_tensor(indices, dtype=torch.int64).reshape(dims, -1)
    # Sums of these are exact in any dtype, so that the dense gradient is really equal.
    values = torch.randint(-8, 9, (indices.size(1), *param.shape[dims:])) / 4
    return torch.sparse_coo_tensor(
        indices, values.to(param.dtype), param.shape, check_invariants=False
    ).to(param.device)
