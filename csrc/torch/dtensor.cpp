#include "torch/dtensor.h"

namespace fused_optim {
namespace {

struct Names {
    py::object module = interned("torch.distributed.tensor"), type = interned("DTensor"),
               local = interned("_local_tensor"), spec = interned("_spec"),
               placements = interned("placements");
};

const Names &names() {
    static const Names *const all = new Names; // outlives the interpreter
    return *all;
}

py::object helpers() { return py::module_::import("fused_optim._distributed"); }

bool dispatches_itself(py::handle tensor) {
    return THPVariable_Unpack(tensor.ptr()).key_set().has(c10::DispatchKey::Python);
}

} // namespace

bool is_dtensor(py::handle tensor) {
    if (!dispatches_itself(tensor)) return false;
    const auto module = py::reinterpret_steal<py::object>(PyImport_GetModule(names().module.ptr()));
    return module && py::isinstance(tensor, module.attr(names().type));
}

py::object local_tensor(py::handle tensor, py::handle param, bool is_gradient) {
    if (!is_dtensor(tensor)) return py::reinterpret_borrow<py::object>(tensor);
    py::object local = tensor.attr(names().local);
    const auto placements = [](py::handle of) {
        return py::object(of.attr(names().spec).attr(names().placements));
    };
    if (tensor.is(param) ||
        (!dispatches_itself(local) && placements(tensor).equal(placements(param))))
        return local;
    return helpers().attr("local_like")(tensor, param, is_gradient);
}

DTensorShards::DTensorShards(const py::list &params)
    : helper_(helpers().attr("Shards")(params)),
      splits_(helper_.attr("splits").cast<std::vector<int>>()) {
    current = this;
}

std::pair<int64_t, int64_t> DTensorShards::whole_matrix_shape(size_t param) const {
    const py::gil_scoped_acquire held;
    return helper_.attr("shape")(param).cast<std::pair<int64_t, int64_t>>();
}

void DTensorShards::share_sums(int split, const at::Tensor &sums) const {
    const py::gil_scoped_acquire held;
    helper_.attr("share_sums")(split, sums);
}

at::Tensor DTensorShards::gather(size_t param, const at::Tensor &shard) const {
    const py::gil_scoped_acquire held;
    return helper_.attr("gather")(param, shard).cast<at::Tensor>();
}

at::Tensor DTensorShards::shard_of(size_t param, const at::Tensor &whole) const {
    const py::gil_scoped_acquire held;
    return helper_.attr("shard_of")(param, whole).cast<at::Tensor>();
}

} // namespace fused_optim
