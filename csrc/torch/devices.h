// Which back end serves a device, and the threads or stream that it runs on.
#pragma once

#include <c10/core/Allocator.h>

#include "fused_optim/fused_optim.h"

namespace fused_optim {

// Throws for a device that this build has no kernels for.
const fo_backend *backend_for(c10::Device device);
fo_runtime runtime_for(c10::Device device);

// The fastest instruction set is in use until this is called.
void set_cpu_backend(const fo_backend *backend);

// From torch's allocator, for the device's current stream.
c10::DataPtr allocate(c10::Device device, size_t bytes);

} // namespace fused_optim
