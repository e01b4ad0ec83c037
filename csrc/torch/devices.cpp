#include "torch/devices.h"

#include <atomic>

#include <ATen/Parallel.h>
#include <c10/core/CPUAllocator.h>
#ifdef FO_WITH_CUDA
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#endif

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

} // namespace

void set_cpu_backend(const fo_backend *backend) { cpu_backend() = backend; }

const fo_backend *backend_for(c10::Device device) {
    if (device.is_cpu()) return cpu_backend();
    TORCH_CHECK(device.is_cuda(), "fused_optim has kernels for CPU and CUDA tensors, not for ",
                device);
#ifdef FO_WITH_CUDA
    return &fo_cuda_backend;
#else
    TORCH_CHECK(false, "fused_optim was built without CUDA, but a parameter is on ", device,
                ". Put the CUDA Toolkit's nvcc on PATH (or set CUDA_HOME), and rebuild with the "
                "command that `python -m fused_optim` prints.");
#endif
}

c10::DataPtr allocate([[maybe_unused]] c10::Device device, size_t bytes) {
#ifdef FO_WITH_CUDA
    if (device.is_cuda()) {
        const c10::cuda::CUDAGuard guard(device);
        return c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
    }
#endif
    return c10::GetCPUAllocator()->allocate(bytes);
}

fo_runtime runtime_for([[maybe_unused]] c10::Device device) {
    fo_runtime runtime{parallel_for, nullptr};
#ifdef FO_WITH_CUDA
    if (device.is_cuda())
        runtime.cuda_stream = c10::cuda::getCurrentCUDAStream(device.index()).stream();
#endif
    return runtime;
}

} // namespace fused_optim
