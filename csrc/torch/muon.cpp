#include "torch/muon.h"

#include <algorithm>
#include <cmath>

#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linalg_vector_norm.h>

namespace fused_optim {
namespace {

constexpr int DIRECTION = FO_STATE + 1;
constexpr int MOST_STEPS = 100;

enum Adjustment : uint8_t { ORIGINAL, MATCH_RMS_ADAMW, SPECTRAL_UNCLAMPED };

double lr_scale(double adjustment, std::pair<int64_t, int64_t> shape) {
    const auto rows = static_cast<double>(shape.first), columns = static_cast<double>(shape.second);
    if (adjustment == double{MATCH_RMS_ADAMW}) return 0.2 * std::sqrt(std::max(rows, columns));
    return std::sqrt(adjustment == double{SPECTRAL_UNCLAMPED} ? rows / columns
                                                              : std::max(1.0, rows / columns));
}

// The iteration runs in bf16, so that is all that the direction needs. fp64 kernels know no other
// format.
at::ScalarType direction_type(const Batch &batch) {
    return batch.is_double ? at::kDouble : at::kBFloat16;
}

int64_t direction_bytes(const Batch &batch) {
    return batch.rows * batch.columns *
           static_cast<int64_t>(c10::elementSize(direction_type(batch)));
}

int64_t batch_bytes(const Table &table) {
    return table.batch ? direction_bytes(*table.batch) * static_cast<int64_t>(table.tensors.size())
                       : 0;
}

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

// The workspace has these parts, each with room for a batch of directions.
enum Part : uint8_t { DIRECTIONS, ITERATE, NEXT_ITERATE, GRAM, POLYNOMIAL, PARTS };

} // namespace

size_t batch_limit(c10::Device device, int64_t elements) {
    // A CPU gains from a batch that stays in its cache, a GPU from one that fills it with work.
    const int64_t most_elements = device.is_cpu() ? 1 << 19 : 1 << 25;
    return std::max<int64_t>(1, most_elements / std::max<int64_t>(1, elements));
}

double Orthogonaliser::option(const Table &table, std::string_view name) const {
    const fo_group &group = settings_.groups[table.tensors[0].group];
    const int index = settings_.rule.option_index(name);
    TORCH_CHECK_TYPE(!group.source[index], "fused_optim: Muon's ", name,
                     " must be a number, not a CUDA tensor");
    return group.value[index];
}

at::Tensor Orthogonaliser::part(const Table &table, int which) const {
    const Batch &batch = table.batch.value(); // NOLINT(bugprone-unchecked-optional-access)
    const at::Tensor &workspace =
        *std::ranges::find(workspaces_, table.device, &at::Tensor::device);
    // Directions lie as their parameters do. The iteration commutes with transposition.
    int64_t outer = batch.transposed ? batch.columns : batch.rows,
            inner = batch.transposed ? batch.rows : batch.columns;
    if (which >= GRAM) outer = inner = std::min(outer, inner);
    const auto count = static_cast<int64_t>(table.tensors.size());
    return workspace[which]
        .view(which == DIRECTIONS ? direction_type(batch) : at::kBFloat16)
        .slice(0, 0, count * outer * inner)
        .view({count, outer, inner});
}

Orthogonaliser::Orthogonaliser(const Settings &settings, c10::ArrayRef<Table *> tables)
    : settings_(settings) {
    for (Table *table : tables) {
        if (!table->batch) continue;
        const Batch &batch = *table->batch;
        for (const char *name : {"a", "b", "c", "eps"}) option(*table, name);
        TORCH_CHECK_VALUE(option(*table, "ns_steps") < MOST_STEPS,
                          "fused_optim: Number of steps must be less than ", MOST_STEPS,
                          ", but ns_steps is ", option(*table, "ns_steps"));
        table->overrides.emplace_back(
            settings.rule.option_index("lr_scale"),
            lr_scale(option(*table, "adjust_lr"),
                     table->split ? settings.shards->whole_matrix_shape(table->positions[0])
                                  : std::pair(batch.rows, batch.columns)));

        if (!std::ranges::count(workspaces_, table->device, &at::Tensor::device)) {
            int64_t bytes = 1;
            for (const Table *other : tables)
                bytes = std::max(bytes, other->device == table->device ? batch_bytes(*other) : 0);
            workspaces_.push_back(at::empty({PARTS, (bytes + 255) / 256 * 256},
                                            at::device(table->device).dtype(at::kByte)));
        }
        char *next = static_cast<char *>(
            std::ranges::find(workspaces_, table->device, &at::Tensor::device)->mutable_data_ptr());
        for (fo_tensor &entry : table->tensors) {
            entry.data[DIRECTION] = std::exchange(next, next + direction_bytes(batch));
            entry.format[DIRECTION] = batch.is_double ? FO_F64 : FO_BF16;
            entry.arrays |= bit(DIRECTION);
        }
    }
}

void Orthogonaliser::run(const Table &table) const {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const at::Tensor directions = part(table, DIRECTIONS);
    if (!table.split) {
        directions.copy_(iterate(table, part(table, ITERATE).copy_(directions),
                                 part(table, NEXT_ITERATE), part(table, GRAM),
                                 part(table, POLYNOMIAL)));
        return;
    }
    // Every rank that has a part of the matrix iterates on all of it.
    const size_t position = table.positions[0];
    const at::Tensor shard =
        table.batch && table.batch->transposed ? directions[0].t() : directions[0];
    const at::Tensor whole =
        settings_.shards->gather(position, shard.to(at::kBFloat16)).unsqueeze(0);
    const int64_t side = std::min(whole.size(1), whole.size(2));
    const at::Tensor squares = whole.new_empty({2, 1, side, side});
    shard.copy_(
        settings_.shards->shard_of(position, iterate(table, whole, whole.new_empty(whole.sizes()),
                                                     squares[0], squares[1])[0]));
}

// Newton-Schulz with a quintic, X <- a X + (b G + c G²) X, where G is the smaller Gram matrix.
at::Tensor Orthogonaliser::iterate(const Table &table, at::Tensor x, at::Tensor next,
                                   const at::Tensor &gram, const at::Tensor &polynomial) const {
    x.div_(at::linalg_vector_norm(x, 2, {1, 2}, /*keepdim=*/true).clamp_min_(option(table, "eps")));
    const bool tall = x.size(1) > x.size(2);
    const double a = option(table, "a"), b = option(table, "b"), c = option(table, "c");
    for (int step = 0; step < option(table, "ns_steps"); step++) {
        symmetric_product(gram, gram, 0, tall ? x.mT() : x, 1);
        symmetric_product(polynomial, gram, b, gram, c);
        product(next, x, a, tall ? x : polynomial, tall ? polynomial : x, 1);
        std::swap(x, next);
    }
    return x;
}

} // namespace fused_optim
