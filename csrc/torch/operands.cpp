#include "torch/operands.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include <c10/core/GradMode.h>

namespace fused_optim {
namespace {

constexpr int NO_FORMAT = -1;

// Complex numbers are pairs of reals.
int format_of(at::ScalarType type) {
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

bool same_precision_class(const at::Tensor &a, const at::Tensor &b) {
    return (format_of(a.scalar_type()) == FO_F64) == (format_of(b.scalar_type()) == FO_F64);
}

// Nearly every tensor: its elements are in its storage, as they are.
bool is_plain(const at::Tensor &tensor) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet lazy(
        {Key::Conjugate, Key::Negative, Key::ZeroTensor, Key::Python, Key::Functionalize});
    const c10::DispatchKeySet keys = tensor.key_set();
    return keys.has(Key::Dense) && !keys.has_any(lazy);
}

bool equal(at::IntArrayRef a, at::IntArrayRef b) {
    if (a.size() != b.size()) return false;
    for (size_t i = 0; i < a.size(); i++)
        if (a[i] != b[i]) return false;
    return true;
}

// Whether element i of one's memory matches element i of the other's, with no gaps.
bool dense_like(const at::Tensor &tensor, const at::Tensor &param) {
    return param.is_non_overlapping_and_dense() && equal(tensor.strides(), param.strides());
}

// Elements from the first to the last, gaps included.
int64_t span_of(const at::Tensor &tensor) {
    int64_t span = 1;
    for (int64_t dim = 0; dim < tensor.dim(); dim++)
        span += (tensor.size(dim) - 1) * tensor.stride(dim);
    return span;
}

// The address of an empty operand: never read, but not null, which would mean that it is absent.
void *nothing() {
    alignas(16) static char place;
    return &place;
}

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

void Describer::check_array(const at::Tensor &tensor, int operand, const at::Tensor &param,
                            at::IntArrayRef shape) const {
    if (operand == FO_MASTER) {
        const at::ScalarType wanted = param.dtype() == at::kHalf ? at::kFloat : at::kShort;
        if (tensor.dtype() != wanted)
            fail(operand, "has dtype ", tensor.dtype(), ", but a ", param.dtype(),
                 " parameter needs ", wanted);
    } else if (format_of(tensor.scalar_type()) == NO_FORMAT)
        fail(operand, "has dtype ", tensor.dtype(),
             ", but must be float32, float64, bfloat16, float16 or complex");
    if (operand == FO_PARAM) return;
    if (operand != FO_MASTER && tensor.dtype() != param.dtype() &&
        (tensor.is_complex() != param.is_complex() || !same_precision_class(tensor, param)))
        fail(operand, "has dtype ", tensor.dtype(), ", which does not go with the parameter's ",
             param.dtype());
    if (!equal(tensor.sizes(), shape))
        fail(operand, "has shape ", tensor.sizes(), ", but the parameter needs ", shape);
}

void Describer::check_device(const at::Tensor &tensor, int operand, const Table &table) const {
    if (tensor.device() != table.device)
        fail(operand, "is on ", tensor.device(), ", but the parameter is on ", table.device);
}

void Describer::check_number(const at::Tensor &tensor, int operand) const {
    if (tensor.dtype() != at::kFloat && tensor.dtype() != at::kDouble)
        fail(operand, "has dtype ", tensor.dtype(), ", but must be float32 or float64");
    if (tensor.numel() != 1)
        fail(operand, "has shape ", tensor.sizes(), ", but must be a single number");
}

void *Describer::address(const at::Tensor &tensor, int operand, int64_t span) {
    c10::TensorImpl *impl = tensor.unsafeGetTensorImpl();
    const bool written = written_ & bit(operand);
    if (written) {
        if (!impl->version_counter().enabled() && !c10::InferenceMode::is_enabled())
            fail(operand, "was made in inference mode, and cannot be updated outside it");
        changed_.push_back(impl);
    }
    if (span == 0) return nothing();
    const c10::Storage &storage = impl->unsafe_storage();
    const auto item = static_cast<int64_t>(impl->dtype().itemsize());
    const int64_t begin = impl->storage_offset() * item, end = begin + span * item;
    if (!storage || end > static_cast<int64_t>(storage.nbytes()) || !storage.data())
        fail(operand, "reaches past the end of its storage, which was freed or resized");
    // Asking for mutable data gives a copy-on-write tensor its own memory.
    char *data =
        static_cast<char *>(written ? storage.mutable_data() : const_cast<void *>(storage.data())) +
        begin;
    overlap_.note(operand, data, end - begin);
    return data;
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
        tensor.storage_offset() % 16 != 0)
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

[[gnu::flatten]] void Describer::add(size_t index, int32_t group, Operands &operands,
                                     Table &table) {
    index_ = index;
    const at::Tensor *&param = operands.tensor[FO_PARAM];
    if (!is_plain(*param)) param = readable(*param, FO_PARAM, *param);
    const int format = format_of(param->scalar_type());
    if (format == NO_FORMAT) check_array(*param, FO_PARAM, *param, {});
    if ((rule_.factored || rule_.proposes) && param->is_complex())
        fail(FO_PARAM, "is complex, which this optimizer does not support");
    const caffe2::TypeMeta dtype = param->dtype();
    const at::IntArrayRef shape = param->sizes();
    const int64_t elements = param->numel();

    fo_tensor &entry = table.tensors.emplace_back();
    table.positions.push_back(index);
    entry.size = param->is_complex() ? 2 * elements : elements;
    entry.group = group;
    entry.arrays = operands.present & (bit(FO_ARRAYS) - 1);
    bool unusual = rule_.factored;
    for (unsigned rest = entry.arrays & ~bit(FO_PARAM); rest; rest &= rest - 1) {
        const at::Tensor &array = *operands.tensor[std::countr_zero(rest)];
        unusual |= array.dtype() == at::kChar || !array.key_set().has(c10::DispatchKey::Dense);
    }
    if (unusual) add_unusual(operands, entry, table);
    const bool factored = entry.data[FO_ROW_MEANS],
               row_by_row = factored || entry.compact || entry.sparse;
    const bool contiguous = row_by_row || param->is_contiguous();
    for (unsigned rest = operands.present; rest; rest &= rest - 1) {
        const int operand = std::countr_zero(rest);
        const at::Tensor *&tensor = operands.tensor[operand];
        const bool is_array = operand < FO_ARRAYS;
        const bool ordinary =
            is_plain(*tensor) && (!is_array || (operand != FO_MASTER && tensor->dtype() == dtype &&
                                                equal(tensor->sizes(), shape)));
        if (!ordinary) tensor = readable(*tensor, operand, *param);
        check_device(*tensor, operand, table);
        if (!is_array) check_number(*tensor, operand);
        else if (!ordinary) check_array(*tensor, operand, *param, shape);
        int64_t span = is_array ? elements : 1;
        if (is_array && elements > 0 &&
            !(contiguous ? tensor->is_contiguous() : dense_like(*tensor, *param))) {
            entry.strided |= bit(operand);
            span = span_of(*tensor);
        }
        entry.format[operand] = is_array && ordinary            ? format
                                : tensor->dtype() == at::kShort ? FO_BF16
                                                                : format_of(tensor->scalar_type());
        entry.data[operand] = address(*tensor, operand, span);
    }
    if (entry.strided || factored) {
        add_axes(operands, entry, table, row_by_row);
        overlap_.note_strides();
    }
}

void Describer::bump_versions() const {
    // An atomic increment waits for its cache line, so the lines are asked for ahead of time.
    for (size_t i = 0; i < changed_.size(); i++) {
        if (i + 16 < changed_.size()) __builtin_prefetch(&changed_[i + 16]->version_counter());
        if (i + 8 < changed_.size())
            __builtin_prefetch(
                *reinterpret_cast<void *const *>(&changed_[i + 8]->version_counter()), 1);
        changed_[i]->bump_version();
    }
}

void Describer::write_back() const {
    if (written_ & bit(FO_GRAD))
        for (const at::Tensor &values : sparse_values_)
            unscale_values(values, settings_.grad_scale, settings_.found_inf);
    for (const StandIn &stand_in : stand_ins_) {
        const c10::NoGradGuard no_grad;
        if (stand_in.written) stand_in.original.copy_(stand_in.plain);
    }
}

} // namespace fused_optim
