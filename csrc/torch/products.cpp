// The matrix products between Muon's two passes, on batches of equal shape.
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/linalg_vector_norm.h>

#include "torch/services.h"

namespace fused_optim {
namespace {

// out = beta * base + alpha * left @ right, for batches. With a beta of 0, base is not read.
void product(at::Tensor out, const at::Tensor &base, double beta, const at::Tensor &left,
             const at::Tensor &right, double alpha) {
    if (left.size(0) > 1) {
        at::baddbmm_out(out, base, left, right, beta, alpha);
        return;
    }
    out = out[0]; // the batched routine is a tenth slower on one matrix
    at::addmm_out(out, base[0], left[0], right[0], beta, alpha);
}

// The same with right = leftᵀ and a symmetric base. A large one gets its lower left quarter by
// transposition, which pays on a CPU.
void symmetric_product(const at::Tensor &out, const at::Tensor &base, double beta,
                       const at::Tensor &left, double alpha) {
    const int64_t size = left.size(1), half = left.is_cpu() && size >= 512 ? size / 2 : size;
    const auto top = [&](const at::Tensor &x) { return half == size ? x : x.slice(1, 0, half); };
    product(top(out), top(base), beta, top(left), left.mT(), alpha);
    if (half == size) return;
    const at::Tensor lower = left.slice(1, half);
    product(out.slice(1, half).slice(2, half), base.slice(1, half).slice(2, half), beta, lower,
            lower.mT(), alpha);
    out.slice(1, half).slice(2, 0, half).copy_(top(out).slice(2, half).mT());
}

// Newton-Schulz with a quintic, X <- a X + (b G + c G²) X, where G is the smaller Gram matrix.
at::Tensor iterate(const fo_batch &batch, at::Tensor x, at::Tensor next, const at::Tensor &gram,
                   const at::Tensor &polynomial) {
    x.div_(at::linalg_vector_norm(x, 2, {1, 2}, /*keepdim=*/true).clamp_min_(batch.eps));
    const bool tall = x.size(1) > x.size(2);
    for (int step = 0; step < batch.steps; step++) {
        symmetric_product(gram, gram, 0, tall ? x.mT() : x, 1);
        symmetric_product(polynomial, gram, batch.b, gram, batch.c);
        product(next, x, batch.a, tall ? x : polynomial, tall ? polynomial : x, 1);
        std::swap(x, next);
    }
    return x;
}

} // namespace

void orthogonalise(const fo_batch &batch, const Ranks *ranks) {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    // Directions lie as their parameters do. The iteration commutes with transposition.
    const int64_t outer = batch.transposed ? batch.columns : batch.rows,
                  inner = batch.transposed ? batch.rows : batch.columns,
                  side = std::min(outer, inner);
    const auto part = [&](int which, int64_t rows, int64_t columns) {
        return tensor_at(batch.device,
                         static_cast<char *>(batch.workspace) + which * batch.part_bytes,
                         {batch.count, rows, columns},
                         which == 0 && batch.is_double ? at::kDouble : at::kBFloat16);
    };
    const at::Tensor directions = part(0, outer, inner);
    if (batch.shard < 0) {
        directions.copy_(iterate(batch, part(1, outer, inner).copy_(directions),
                                 part(2, outer, inner), part(3, side, side), part(4, side, side)));
        return;
    }
    // Every rank that has a part of the matrix iterates on all of it.
    const at::Tensor shard = batch.transposed ? directions[0].t() : directions[0];
    const at::Tensor whole = ranks->gather(batch.shard, shard.to(at::kBFloat16)).unsqueeze(0);
    const int64_t whole_side = std::min(whole.size(1), whole.size(2));
    const at::Tensor squares = whole.new_empty({2, 1, whole_side, whole_side});
    shard.copy_(ranks->shard_of(batch.shard, iterate(batch, whole, whole.new_empty(whole.sizes()),
                                                     squares[0], squares[1])[0]));
}

} // namespace fused_optim
