// What torch lends to one step: threads, streams, memory, copies, collectives and products.
#pragma once

#include <memory_resource>

#include <c10/core/DeviceGuard.h>

#include "torch/views.h"

namespace fused_optim {

// The fastest instruction set is in use until this is called.
void set_cpu_backend(const fo_backend *backend);

// Null for a device that this build's kernels run on. It completes "has no kernels for cuda:0: ".
const char *why_no_kernels(c10::Device id);

struct Device : fo_device {
    c10::Device id;
    std::string text;
};

// NULL is the host.
inline c10::Device id_of(const fo_device *device) {
    return device ? static_cast<const Device *>(device)->id : c10::kCPU;
}

struct Services {
    explicit Services(const Call &call) : call(call), views(call) {} // NOLINT(*-member-init)

    // Throws for a device that this build has no kernels for.
    const fo_device *device(c10::Device id);

    static const fo_services table; // its context is a Services
    const Call &call;
    Views views;
    std::array<std::max_align_t, 512> first_memory; // all that a small step needs
    std::pmr::monotonic_buffer_resource host_memory{first_memory.data(), sizeof first_memory};
    std::pmr::list<Device> devices{&host_memory};
    std::vector<c10::DataPtr> device_memory;
    std::vector<at::Tensor> numbers, gathered;
    c10::OptionalDeviceGuard current_device;
};

} // namespace fused_optim
