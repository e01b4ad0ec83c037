#include "torch/operands.h"

#include <bit>

#include <c10/core/GradMode.h>

#include "torch/tensor_forms.h"

namespace fused_optim {

void Describer::check_array(const at::Tensor &tensor, int operand, const at::Tensor &param,
                            at::IntArrayRef shape) const {
    if (operand == FO_MASTER) {
        const at::ScalarType wanted = param.dtype() == at::kHalf ? at::kFloat : at::kBFloat16;
        if (tensor.dtype() != wanted && (wanted == at::kFloat || tensor.dtype() != at::kShort))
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
