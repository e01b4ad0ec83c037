#include "torch/services.h"

#include <atomic>

#include <ATen/Parallel.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>

namespace fused_optim {
namespace {

std::atomic<const fo_backend *> &cpu_backend() {
    static std::atomic<const fo_backend *> backend = [] {
        const char *const *isa = fo_cpu_isas;
        while (!fo_cpu_backend(*isa)) isa++; // the last runs anywhere
        return fo_cpu_backend(*isa);
    }();
    return backend;
}

void parallel_for(int64_t count, int64_t grain, fo_range_function run, void *context) {
    at::parallel_for(0, count, grain,
                     [&](int64_t begin, int64_t end) { run(context, begin, end); });
}

Services &self(void *context) { return *static_cast<Services *>(context); }

void enter(void *context, const fo_device *device) {
    if (!device->is_host) self(context).current_device.reset_device(id_of(device));
}

// Torch's allocator hands freed memory only to later work on the same stream, and keeps what a CUDA
// graph has captured, so this may be dropped while the kernels are still queued.
void *allocate(void *context, const fo_device *device, size_t bytes) {
    if (!device || (device->is_host && bytes <= 64))
        return self(context).host_memory.allocate(bytes, 16);
    // Unlike c10::GetAllocator, the hooks follow torch.cuda.memory.change_current_allocator.
    c10::Allocator *allocator = device->is_host
                                    ? c10::GetCPUAllocator()
                                    : at::detail::getCUDAHooks().getCUDADeviceAllocator();
    enter(context, device);
    return self(context).device_memory.emplace_back(allocator->allocate(bytes)).mutable_get();
}

// A copy to the CPU has to be waited for; one to a GPU is ordered by its stream.
const void *fetch(void *context, const void *handle, const fo_device *device, int format) {
    const at::Tensor &number = *static_cast<const at::Tensor *>(handle);
    const at::ScalarType type = format == FO_F32 ? at::kFloat : at::kDouble;
    if (number.device() == id_of(device) && number.scalar_type() == type)
        return number.const_data_ptr();
    return self(context)
        .numbers.emplace_back(number.detach().to(id_of(device), type, !device->is_host))
        .const_data_ptr();
}

at::Tensor tensor_at(const fo_device *device, const void *data, at::IntArrayRef sizes,
                     at::ScalarType type, at::OptionalIntArrayRef strides = {}) {
    // Told the device, torch does not ask the driver about the address, which may be null.
    return at::for_blob(const_cast<void *>(data), sizes)
        .strides(strides)
        .options(at::device(id_of(device)).dtype(type))
        .target_device(id_of(device))
        .make_tensor();
}

at::ScalarType type_of(int format) {
    return std::array{at::kFloat, at::kDouble, at::kBFloat16, at::kHalf}[format];
}

at::Tensor rows_at(const fo_shards &how, const void *data, int64_t count, int64_t size) {
    return tensor_at(how.device, data, {count, size}, type_of(how.format));
}

void multiply(void *, const fo_product *product) {
    const c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset |
                                                   c10::autograd_dispatch_keyset);
    const size_t single =
        product->count == 1; // the batched routine is a tenth slower on one matrix
    const auto view = [&](const fo_matrices_view &x) {
        const std::array sizes = {product->count, x.rows, x.columns},
                         strides = {x.matrix_stride, x.row_stride, x.column_stride};
        return tensor_at(product->device, x.data, at::IntArrayRef(sizes).slice(single),
                         type_of(product->format), at::IntArrayRef(strides).slice(single));
    };
    const at::Tensor out = view(product->out), left = view(product->left),
                     right = view(product->right);
    if (product->addend.data != product->out.data) out.copy_(view(product->addend));
    // With an alpha of 0, a CPU's batched bf16 routine ignores beta.
    if (product->alpha == 0) product->beta == 0 ? out.zero_() : out.mul_(product->beta);
    else if (single) out.addmm_(left, right, product->beta, product->alpha);
    else out.baddbmm_(left, right, product->beta, product->alpha);
}

const char *obstacle_on(c10::Device gpu) {
    const at::CUDAHooksInterface &hooks = at::detail::getCUDAHooks();
    if (hooks.hasROCM()) return "it has none for AMD GPUs (ROCm)";
    c10::OptionalDeviceGuard current;
    if (gpu.index() < hooks.deviceCount()) current.reset_device(gpu);
    return fo_cuda_obstacle();
}

} // namespace

const char *why_no_kernels(c10::Device id) {
    if (id.is_cpu()) return nullptr;
    if (!id.is_cuda()) return "it has them only for CPUs and NVIDIA GPUs";
    // By device index: null until it has been asked, and empty if there is no obstacle.
    static std::array<std::atomic<const char *>, 256> answers;
    std::atomic<const char *> &known = answers[static_cast<uint8_t>(id.index())];
    if (!known) {
        const char *obstacle = obstacle_on(id);
        known = obstacle ? obstacle : "";
    }
    return *known ? known.load() : nullptr;
}

void set_cpu_backend(const fo_backend *backend) { cpu_backend() = backend; }

const fo_device *Services::device(c10::Device id) {
    for (const Device &known : devices)
        if (known.id == id) return &known;
    TORCH_CHECK(id.is_cpu() || id.is_cuda(),
                "fused_optim has kernels for CPU and CUDA tensors, not for ", id);
    TORCH_CHECK(!why_no_kernels(id), "fused_optim has no kernels for ", id, ": ",
                why_no_kernels(id), ". Nothing was changed.");
    Device &made = devices.emplace_back(
        Device{{cpu_backend(), {parallel_for}, id.is_cpu()}, id, id.is_cpu() ? "cpu" : id.str()});
    made.name = made.text.c_str();
    if (id.is_cpu()) return &made;
    made.backend = fo_cuda.backend;
    made.runtime.cuda_stream = c10::impl::VirtualGuardImpl(id.type()).getStream(id).native_handle();
    return &made;
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the lambdas do not run here
const fo_services Services::table = {
    .describe =
        [](void *context, int32_t position, unsigned written, fo_param *param) {
            const c10::Device id = self(context).views.next_param().device();
            const std::pmr::list<Device> &known = self(context).devices;
            param->device = !known.empty() && known.front().id == id ? &known.front()
                                                                     : self(context).device(id);
            self(context).views.describe(position, written, *param);
        },
    .make_dense = [](void *context, int operand,
                     fo_view *view) { self(context).views.make_dense(operand, *view); },
    .refuse = [](void *context, const fo_problem *problem) { self(context).call.refuse(*problem); },
    .commit = [](void *context) { self(context).views.commit(); },
    .allocate = allocate,
    .enter = enter,
    .fetch = fetch,
    .copy =
        [](void *, const fo_device *to_device, void *to, const fo_device *from_device,
           const void *from, size_t bytes) {
            const auto size = static_cast<int64_t>(bytes);
            tensor_at(to_device, to, size, at::kByte)
                .copy_(tensor_at(from_device, from, size, at::kByte), id_of(to_device).is_cuda());
        },
    .share_sums =
        [](void *context, int32_t split, const fo_device *device, fo_sums *sums, int32_t count) {
            self(context).call.ranks->share_sums(
                split,
                tensor_at(device, sums, {count, sizeof(fo_sums) / sizeof(double)}, at::kDouble));
        },
    .multiply = multiply,
    .gather =
        [](void *context, const fo_shards *how, int64_t *count) {
            if (!how->one_per_row) self(context).gathered.clear(); // the batch before is done
            const at::Tensor &whole =
                self(context).gathered.emplace_back(self(context).call.ranks->gather(
                    *how, rows_at(*how, how->data, how->count, how->size_each)));
            *count = whole.size(0);
            return whole.mutable_data_ptr();
        },
    .scatter =
        [](void *context, const fo_shards *how, const void *whole, int64_t count) {
            self(context).call.ranks->scatter(*how,
                                              rows_at(*how, how->data, how->count, how->size_each),
                                              rows_at(*how, whole, count, how->whole_size_each));
        },
};

} // namespace fused_optim
