// Registers the ops as torch.ops.fused_optim.
#include <torch/library.h>

#include "torch/step.h"

namespace fused_optim {
namespace {

// The fake implementation: the op returns nothing, so there is nothing to make. One meta tensor is
// enough to send a call here, so a call with real parameters goes on to the real checks.
void step_on_meta(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
    const size_t arguments = op.schema().arguments().size();
    if (std::ranges::all_of(torch::jit::peek(*stack, 1, arguments).toTensorVector(),
                            &at::Tensor::is_meta))
        torch::jit::drop(*stack, arguments);
    else op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

// The ops update in place outside autograd, and see to lazy conjugation and negation themselves.
void pass_through(torch::Library &library) {
    library.impl("step", torch::CppFunction::makeFallthrough());
}

} // namespace

TORCH_LIBRARY(fused_optim, library) {
    // `-> *` tells TorchScript that the tensors in a list are written, and not just the list.
    // Without it a call is dropped as dead code.
    library.def(
        "step(str rule, Tensor(a! -> *)[] params, Tensor(b! -> *)[] grads, Tensor(c! -> *)[] "
        "state, float[] "
        "options, "
        "Tensor[] option_tensors, int[] option_positions=[], int[] group_sizes=[], int[] roles=[], "
        "float[] stages=[], Tensor? grad_scale=None, Tensor? found_inf=None, Tensor(d!)? "
        "grad_norm=None) -> ()",
        {at::Tag::pt2_compliant_tag});
}

TORCH_LIBRARY_IMPL(fused_optim, CompositeExplicitAutograd, library) {
    library.impl("step", TORCH_FN(step));
}
TORCH_LIBRARY_IMPL(fused_optim, Meta, library) {
    library.impl("step", torch::CppFunction::makeFromBoxedFunction<step_on_meta>());
}
TORCH_LIBRARY_IMPL(fused_optim, Autograd, library) { pass_through(library); }
TORCH_LIBRARY_IMPL(fused_optim, ADInplaceOrView, library) { pass_through(library); }
TORCH_LIBRARY_IMPL(fused_optim, Conjugate, library) { pass_through(library); }
TORCH_LIBRARY_IMPL(fused_optim, Negative, library) { pass_through(library); }

} // namespace fused_optim
