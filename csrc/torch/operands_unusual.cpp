// The Describer's work for operands that are not dense arrays laid out like their parameter.
#include <algorithm>
#include <numeric>

#include <c10/core/GradMode.h>

#include "torch/operands.h"
#include "torch/tensor_forms.h"

namespace fused_optim {
namespace {

// Joins neighbouring axes that every array walks as one.
void append_axis(std::vector<fo_axis> &axes, size_t first, const fo_axis &axis) {
    bool joins = axes.size() > first;
    for (int array = 0; joins && array < FO_ARRAYS; array++)
        joins = axis.stride[array] == axes.back().stride[array] * axes.back().size;
    if (joins) axes.back().size *= axis.size;
    else axes.push_back(axis);
}

} // namespace

// The rare tensor that kernels cannot read as it lies gets a temporary stand-in.
const at::Tensor *Describer::readable(const at::Tensor &tensor, int operand,
                                      const at::Tensor &param) {
    const bool convert = operand == FO_GRAD && tensor.dtype() != param.dtype() &&
                         format_of(tensor.scalar_type()) != NO_FORMAT &&
                         tensor.is_complex() == param.is_complex() &&
                         !same_precision_class(tensor, param);
    if (is_plain(tensor) && !convert) return &tensor;
    if (!tensor.defined()) fail(operand, "is not a tensor");
    const bool sparse_grad = operand == FO_GRAD && tensor.is_sparse();
    if ((tensor.layout() != at::kStrided && !sparse_grad) || tensor.is_nested())
        fail(operand, "has layout ", tensor.is_nested() ? "nested" : c10::str(tensor.layout()),
             ", but must be dense");
    const c10::NoGradGuard no_grad;
    at::Tensor plain = (sparse_grad ? dense_gradient(tensor) : tensor).resolve_conj().resolve_neg();
    if (convert)
        plain = plain.to(param.is_complex() ? param.scalar_type()
                                            : c10::promoteTypes(param.scalar_type(), at::kFloat));
    if (!is_plain(plain)) fail(operand, "is a kind of tensor that has no memory of its own");
    if (sparse_grad) sparse_values_.push_back(tensor._values());
    return &stand_ins_
                .emplace_back(StandIn{tensor, plain, (written_ & bit(operand)) && !sparse_grad})
                .plain;
}

// Takes a factored rule's row and column states out of `operands`, unless they are plain arrays.
void Describer::add_means(Operands &operands, fo_tensor &entry, const Table &table) {
    const at::Tensor &param = *operands.tensor[FO_PARAM];
    if (param.size(-1) == 1 && param.size(-2) == 1) return;
    for (int which = 0; which < 2; which++) {
        const int operand = FO_ROW_MEANS + which;
        const at::Tensor *means = readable(*operands.tensor[FO_STATE + 1 + which], operand, param);
        operands.present &= ~bit(FO_STATE + 1 + which);
        entry.arrays &= ~bit(FO_STATE + 1 + which);
        at::DimVector shape(param.sizes());
        shape[shape.size() - 1 - which] = 1;
        check_device(*means, operand, table);
        check_array(*means, operand, param, shape);
        if (!means->is_contiguous())
            means = &stand_ins_
                         .emplace_back(StandIn{*operands.tensor[FO_STATE + 1 + which],
                                               means->detach().contiguous(), true})
                         .plain;
        if (param.numel() == 0) continue;
        entry.format[operand] = format_of(means->scalar_type());
        entry.data[operand] = address(*means, operand, means->numel());
    }
}

void Describer::add_compact(const at::Tensor &tensor, int operand, const at::Tensor &param,
                            fo_tensor &entry) {
    if (rule_.factored || rule_.proposes || format_of(param.scalar_type()) == FO_F64)
        fail(operand, "is int8, which Adafactor, Muon and float64 parameters do not support");
    const std::array<int64_t, 2> shape = {compact_rows(entry.size), FO_COMPACT_ROW_BYTES};
    if (!is_plain(tensor) || !equal(tensor.sizes(), shape) || !tensor.is_contiguous() ||
        (reinterpret_cast<uintptr_t>(tensor.storage().data()) + tensor.storage_offset()) % 16 != 0)
        fail(operand, "is int8 with shape ", tensor.sizes(),
             ", but must be contiguous, aligned to 16 bytes and of shape ", at::IntArrayRef(shape));
    entry.compact |= bit(operand);
    entry.format[operand] = FO_BF16;
    entry.data[operand] = address(tensor, operand, tensor.numel());
}

void Describer::add_sparse(Operands &operands, fo_tensor &entry, Table &table) {
    const at::Tensor &param = *operands.tensor[FO_PARAM], &grad = *operands.tensor[FO_GRAD];
    check_device(grad, FO_GRAD, table);
    if (!equal(grad.sizes(), param.sizes()))
        fail(FO_GRAD, "has shape ", grad.sizes(), ", but the parameter needs ", param.sizes());
    std::string problem;
    SparseGradient sorted = sort_entries(grad, problem);
    if (!problem.empty()) fail(FO_GRAD, problem);
    const int64_t width = sorted.width * (param.is_complex() ? 2 : 1);
    const bool splits_blocks = entry.compact && width % FO_COMPACT_BLOCK != 0;
    if (splits_blocks && rule_.name == "sparse_adam")
        fail(FO_GRAD, "has rows of ", width, ", but with int8 state they must be a multiple of 8");
    if (splits_blocks || rule_.proposes || entry.size == 0) return; // it gets a dense stand-in

    // Autograd may have given the same memory to a dense gradient, which is about to be unscaled.
    if (written_ & bit(FO_GRAD)) sorted.values = sorted.values.clone();
    const at::Tensor &values = *readable(sorted.values, FO_GRAD, param);
    if (&values != &sorted.values) stand_ins_.back().written = false;
    check_array(values, FO_GRAD, param, values.sizes());
    sorted.values = values;
    sparse_values_.push_back(grad._values());
    operands.present &= ~bit(FO_GRAD);
    entry.format[FO_GRAD] = format_of(param.scalar_type()) == FO_F64 ? FO_F64 : FO_F32;
    entry.data[FO_GRAD] = nothing();
    table.sparse.push_back({values.const_data_ptr(), sorted.rows.const_data_ptr<int64_t>(),
                            sorted.order.const_data_ptr<int64_t>(), sorted.rows.numel(), width,
                            static_cast<fo_format>(format_of(values.scalar_type())),
                            rule_.zero_grad(settings_.groups[entry.group])});
    entry.sparse = static_cast<int32_t>(table.sparse.size());
    sparse_.push_back(std::move(sorted));
}

// Describes the operands that are not arrays of the parameter's shape, and takes them out of
// `operands`.
void Describer::add_unusual(Operands &operands, fo_tensor &entry, Table &table) {
    for (int operand = FO_STATE; operand < FO_ACCUMULATOR; operand++) {
        if (!(operands.present & bit(operand)) || operands.tensor[operand]->dtype() != at::kChar)
            continue;
        check_device(*operands.tensor[operand], operand, table);
        add_compact(*operands.tensor[operand], operand, *operands.tensor[FO_PARAM], entry);
        operands.present &= ~bit(operand);
    }
    if ((operands.present & bit(FO_GRAD)) && operands.tensor[FO_GRAD]->is_sparse())
        add_sparse(operands, entry, table);
    if (rule_.factored && (operands.present & bit(FO_STATE + 1))) add_means(operands, entry, table);
}

// Elements are numbered in the order of the parameter's memory, unless something needs them row by
// row.
void Describer::add_axes(const Operands &operands, fo_tensor &entry, Table &table,
                         bool row_by_row) const {
    const at::Tensor &param = *operands.tensor[FO_PARAM];
    c10::SmallVector<int64_t, 8> order(param.dim());
    std::iota(order.rbegin(), order.rend(), 0);
    const bool factored = entry.data[FO_ROW_MEANS];
    if (!row_by_row)
        std::ranges::stable_sort(order, {}, [&](int64_t dim) { return param.stride(dim); });

    const size_t first = table.axes.size();
    const int64_t parts = param.is_complex() ? 2 : 1;
    const auto add = [&](int64_t size, auto stride_of) {
        fo_axis axis{size, {}};
        for (int array = 0; array < FO_ARRAYS; array++)
            if (operands.present & bit(array))
                axis.stride[array] = stride_of(*operands.tensor[array]);
        const size_t kept_apart = first + (factored ? 2 : 0);
        if (table.axes.size() < kept_apart) table.axes.push_back(axis);
        else if (size > 1) append_axis(table.axes, kept_apart, axis);
    };
    if (param.is_complex()) add(parts, [](const at::Tensor &) { return 1; });
    for (const int64_t dim : order)
        add(param.size(dim), [&](const at::Tensor &tensor) { return tensor.stride(dim) * parts; });
    entry.first_axis = static_cast<int32_t>(first);
    entry.axis_count =
        static_cast<uint8_t>(table.axes.size() - first); // each at least doubles the size
}

} // namespace fused_optim
