#include "torch/views.h"

#include <bit>

#include <ATen/core/CachingHostAllocator.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace fused_optim {
namespace {

constexpr int NO_FORMAT = -1;

// Complex numbers are pairs of reals. The extra bits of master weights may come as int16.
int format_of(at::ScalarType type, int operand) {
    if (operand >= FO_SCALES) return type == at::kByte ? FO_INT8 : NO_FORMAT;
    switch (type) {
    case at::kFloat:
    case at::kComplexFloat: return FO_F32;
    case at::kDouble:
    case at::kComplexDouble: return FO_F64;
    case at::kBFloat16: return FO_BF16;
    case at::kHalf:
    case at::kComplexHalf: return FO_F16;
    case at::kChar: return operand >= FO_STATE ? FO_INT8 : NO_FORMAT;
    case at::kShort: return operand == FO_MASTER ? FO_BF16 : NO_FORMAT;
    default: return NO_FORMAT;
    }
}

// Nearly every tensor: its elements are in its storage, as they are.
bool is_plain(const at::Tensor &tensor) {
    using Key = c10::DispatchKey;
    constexpr c10::DispatchKeySet lazy(
        {Key::Conjugate, Key::Negative, Key::ZeroTensor, Key::Python, Key::Functionalize});
    return tensor.key_set().has(Key::Dense) && !tensor.key_set().has_any(lazy);
}

// Elements from the first to the last, gaps included.
int64_t span_of(const fo_view &view) {
    if (view.order != FO_WITH_GAPS || view.count == 0) return view.count;
    int64_t span = 1;
    for (int32_t dim = 0; dim < view.dims; dim++) span += (view.sizes[dim] - 1) * view.strides[dim];
    return span;
}

// Gradients must be fp64 exactly when their parameter is.
at::Tensor in_precision_of(const at::Tensor &grad, const at::Tensor &param) {
    const int format = format_of(grad.scalar_type(), FO_GRAD);
    if (format == NO_FORMAT || grad.is_complex() != param.is_complex() ||
        (format == FO_F64) == (format_of(param.scalar_type(), FO_PARAM) == FO_F64))
        return grad;
    return grad.to(param.is_complex() ? param.scalar_type()
                                      : c10::promoteTypes(param.scalar_type(), at::kFloat));
}

} // namespace

template <typename... Parts> void Views::fail(int operand, const Parts &...parts) const {
    const char *key =
        fo_operand_key(fo_rules[call_.groups[call_.params[position_].group].rule], operand);
    const std::string name = key                  ? c10::str("state '", key, "'")
                             : operand == FO_GRAD ? "the gradient"
                                                  : "the parameter";
    call_.refuse({FO_BAD_TENSOR, position_, -1, c10::str(name, " ", parts...).c_str()});
}

// With thousands of tensors a step mostly waits for their scattered objects, so those of later
// ones are fetched meanwhile.
const at::Tensor &Views::take() {
    constexpr ptrdiff_t AHEAD = 10;
    if (call_.tensors.data() + call_.tensors.size() - next_ > 2 * AHEAD) {
        prefetch(next_[2 * AHEAD]);
        const c10::StorageImpl *storage =
            next_[AHEAD].unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
        __builtin_prefetch(storage);
        __builtin_prefetch(reinterpret_cast<const char *>(storage) + 64);
    }
    return *next_++;
}

// A GPU steps arrays of state in pinned memory, which must then outlast the stream's work.
void Views::reach_across(const at::Tensor &tensor, int operand) const {
    const c10::Device device = current_[FO_PARAM]->device();
    if (!device.is_cuda() || operand < FO_STATE || is_counter(operand) || !is_offloaded(tensor))
        fail(operand, "is on ", tensor.device(), ", but the parameter is on ", device);
    const at::DataPtr &memory = tensor.storage().data_ptr();
    at::getHostAllocator(at::kCUDA)->record_event(
        memory.get(), memory.get_context(),
        c10::impl::VirtualGuardImpl(at::kCUDA).getStream(device));
}

inline void *Views::address(const at::Tensor &tensor, int operand, bool written, int64_t span) {
    alignas(16) static char nothing;
    c10::TensorImpl *impl = tensor.unsafeGetTensorImpl();
    if (written && !impl->version_counter().enabled() && !c10::InferenceMode::is_enabled())
        fail(operand, "was made in inference mode, and cannot be updated outside it");
    if (written) changed_.push_back(impl);
    if (span == 0) return &nothing;
    const c10::Storage &storage = impl->unsafe_storage();
    const size_t item = impl->dtype().itemsize(), begin = impl->storage_offset() * item;
    if (!storage || begin + span * item > storage.nbytes() || !storage.data())
        fail(operand, "reaches past the end of its storage, which was freed or resized");
    // Asking for mutable data gives a copy-on-write tensor its own memory.
    return static_cast<char *>(written ? storage.mutable_data()
                                       : const_cast<void *>(storage.data())) +
           begin;
}

inline void Views::show(const at::Tensor &tensor, int operand, bool written, fo_view &view) {
    const int format = format_of(tensor.scalar_type(), operand);
    if (format == NO_FORMAT)
        fail(operand, "has dtype ", tensor.dtype(),
             operand >= FO_SCALES ? ", but must be uint8"
                                  : ", but must be float32, float64, bfloat16, float16 or complex");
    const bool is_elsewhere = tensor.device() != current_[FO_PARAM]->device();
    if (is_elsewhere) reach_across(tensor, operand);
    view = {.sizes = tensor.sizes().data(),
            .strides = tensor.strides().data(),
            .count = tensor.numel(),
            .dims = static_cast<int32_t>(tensor.dim()),
            .format = static_cast<uint8_t>(format),
            .order = static_cast<uint8_t>(tensor.is_contiguous()                  ? FO_ROW_MAJOR
                                          : tensor.is_non_overlapping_and_dense() ? FO_PERMUTED
                                                                                  : FO_WITH_GAPS),
            .is_offloaded = is_elsewhere,
            .is_complex = tensor.is_complex()};
    view.data = address(tensor, operand, written, span_of(view));
}

const at::Tensor &Views::stand_in(const at::Tensor &tensor, at::Tensor plain, bool written) {
    const bool copied = written && !plain.is_same(tensor);
    return stand_ins_.emplace_back(StandIn{copied ? tensor : at::Tensor(), std::move(plain)}).plain;
}

// The rare tensor that kernels cannot read as it lies gets a temporary stand-in.
void Views::show_unusual(const at::Tensor &tensor, int operand, fo_param &param) {
    const c10::NoGradGuard no_grad;
    const bool sparse = operand == FO_GRAD && tensor.defined() && tensor.is_sparse(),
               written = written_ & bit(operand);
    if (!tensor.defined()) fail(operand, "is not a tensor");
    if ((tensor.layout() != at::kStrided && !sparse) || tensor.is_nested())
        fail(operand, "has layout ", tensor.is_nested() ? "nested" : c10::str(tensor.layout()),
             ", but must be dense");
    at::Tensor plain =
        (sparse ? tensor._values().contiguous() : tensor).resolve_conj().resolve_neg();
    if (operand == FO_GRAD) plain = in_precision_of(plain, *current_[FO_PARAM]);
    if (!is_plain(plain)) fail(operand, "is a kind of tensor that has no memory of its own");
    fo_view &view = param.view[operand];
    if (!sparse) return show(stand_in(tensor, plain, written), operand, written, view);

    const int64_t dims = tensor.sparse_dim(), count = tensor._nnz();
    if (tensor._indices().sizes() != at::IntArrayRef({dims, count}) || plain.size(0) != count ||
        plain.sizes().slice(1) != tensor.sizes().slice(dims))
        fail(operand, "has indices and values that do not go with its shape");
    if (written) values_to_unscale_.push_back(tensor._values());
    // Autograd may have given the same memory to a dense gradient, which is about to be unscaled.
    show(stand_in(tensor, written ? plain.clone() : plain, false), operand, false, view);
    view.sizes = tensor.sizes().data();
    view.dims = static_cast<int32_t>(tensor.dim());
    const at::Tensor indices =
        dims ? tensor._indices().contiguous() : tensor._indices().new_zeros({count});
    entries_ = {stand_in(tensor, indices, false).const_data_ptr<int64_t>(), dims, count};
    param.sparse = &entries_;
}

[[gnu::flatten]] void Views::describe(int32_t position, unsigned written, fo_param &param) {
    position_ = position;
    written_ = written;
    param.group = call_.params[position].group;
    param.operands = call_.params[position].operands;
    param.sparse = nullptr;
    const at::Tensor &weight = *next_;
    const fo_view &model = param.view[FO_PARAM];
    const auto is_alike = [&](const at::Tensor &tensor) {
        return tensor.dtype() == weight.dtype() && is_plain(tensor) &&
               tensor.device() == weight.device() && tensor.is_contiguous() &&
               tensor.dim() == model.dims &&
               std::equal(model.sizes, model.sizes + model.dims, tensor.sizes().data(),
                          std::equal_to());
    };
    unsigned alike = 0;
    for (unsigned rest = param.operands; rest; rest &= rest - 1) {
        const int operand = std::countr_zero(rest);
        const at::Tensor &tensor = *(current_[operand] = &take());
        if (operand > FO_PARAM && operand < FO_ARRAYS && model.order == FO_ROW_MAJOR &&
            is_alike(tensor)) {
            param.view[operand] = model;
            param.view[operand].data =
                address(tensor, operand, written & bit(operand), model.count);
            alike |= bit(operand);
            continue;
        }
        if (is_plain(tensor) &&
            (operand != FO_GRAD || tensor.dtype() == current_[FO_PARAM]->dtype()))
            show(tensor, operand, written & bit(operand), param.view[operand]);
        else show_unusual(tensor, operand, param);
        if (const int scales = scales_of(operand, tensor))
            show_unusual(*(current_[scales] = &take()), scales, param);
    }
    param.alike = alike;
    const int64_t *whole = call_.params[position].whole_sizes;
    param.whole_sizes = whole ? whole : param.view[FO_PARAM].sizes;
    param.split = call_.ranks ? call_.ranks->splits[position] : 0;
    std::tie(param.sharded_dims, param.split_ranks) =
        param.split ? call_.ranks->cuts[param.split] : std::pair(0U, 1);
    param.counted = !call_.ranks || !call_.ranks->counted || (*call_.ranks->counted)[position];
}

void Views::make_dense(int operand, fo_view &view) {
    const c10::NoGradGuard no_grad;
    const at::Tensor &tensor = *current_[operand];
    if (!tensor.is_sparse())
        return show(stand_in(tensor, tensor.detach().resolve_neg().contiguous(), true), operand,
                    true, view);
    // Repeats are added in at least fp32. The values are always copied: to_dense() writes out of
    // bounds for some strides of a dimension of size 1.
    const at::Tensor values = tensor._values().to(
        c10::promoteTypes(tensor.scalar_type(), at::kFloat), /*non_blocking=*/false,
        /*copy=*/true, at::MemoryFormat::Contiguous);
    const at::Tensor dense =
        at::_sparse_coo_tensor_unsafe(tensor._indices(), values, tensor.sizes(),
                                      tensor.options().dtype(values.dtype()))
            .to_dense();
    show(stand_in(tensor, in_precision_of(dense, *current_[FO_PARAM]), false), operand, false,
         view);
}

void Views::commit() const {
    // An atomic increment waits for its cache line, so the lines are asked for ahead of time.
    for (size_t i = 0; i < changed_.size(); i++) {
        if (i + 16 < changed_.size()) __builtin_prefetch(&changed_[i + 16]->version_counter());
        if (i + 8 < changed_.size())
            __builtin_prefetch(
                *reinterpret_cast<void *const *>(&changed_[i + 8]->version_counter()), 1);
        changed_[i]->bump_version();
    }
}

void Views::write_back() const {
    const c10::NoGradGuard no_grad;
    for (const at::Tensor &values : values_to_unscale_) {
        // NOLINTNEXTLINE(bugprone-unchecked-optional-access): only a scale queues these
        const at::Tensor &scale = *call_.grad_scale;
        at::Tensor factor = scale.to(values.device(), at::kDouble).reshape({}).reciprocal();
        if (call_.found_inf && call_.found_inf->defined())
            factor = factor.masked_fill(call_.found_inf->to(values.device()).reshape({}).ne(0), 1);
        values.mul_(factor);
    }
    for (const StandIn &each : stand_ins_)
        if (each.original.defined()) each.original.copy_(each.plain);
}

} // namespace fused_optim
