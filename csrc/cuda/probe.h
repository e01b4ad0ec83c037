/* Asks the driver whether it can run this build's kernels on the current device. */
#pragma once

#include "fused_optim/job.h"

#ifdef __cplusplus
extern "C" {
#endif

fo_error fo_cuda_probe(void);

#ifdef __cplusplus
}
#endif
