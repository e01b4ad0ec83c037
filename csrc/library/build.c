/* Records what the build found. FO_TOOLKIT and FO_ARCHITECTURES come from its command line. */
#include "fused_optim/library.h"

#ifdef FO_WITH_CUDA
#include "cuda/probe.h"

const fo_cuda_build fo_cuda = {&fo_cuda_backend, FO_TOOLKIT, FO_ARCHITECTURES};

fo_error fo_cuda_obstacle(void) { return fo_cuda_probe(); }
#else
const fo_cuda_build fo_cuda = {NULL, FO_TOOLKIT, ""};

fo_error fo_cuda_obstacle(void) { return "it was built without CUDA, as " FO_TOOLKIT; }
#endif
