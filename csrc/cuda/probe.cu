#include "cuda/probe.h"

/* Never launched. It is compiled for the same architectures as the others. */
__global__ void probe_kernel() {}

fo_error fo_cuda_probe(void) {
    cudaFuncAttributes attributes;
    const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
    cudaGetLastError(); /* or the next launch would report it */
    switch (status) {
    case cudaErrorInsufficientDriver:
    case cudaErrorCallRequiresNewerDriver:
    case cudaErrorUnsupportedPtxVersion:
        return "it needs a newer NVIDIA driver, or a build with an older CUDA toolkit";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction: return "it was not built for this GPU's architecture";
    default: return nullptr; /* any other trouble may pass, and a launch reports it if not */
    }
}
