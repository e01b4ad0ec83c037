/* What this build of libfused_optim.so holds. */
#pragma once

#include "fused_optim/job.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    const fo_backend *backend; /* NULL in a build without CUDA */
    const char *toolkit;       /* its version, or else why the build had none */
    const char *architectures; /* such as "8.0 9.0+PTX" */
} fo_cuda_build;

extern const fo_cuda_build fo_cuda;

/* Why the CUDA back end cannot run on the current CUDA device, or NULL if it can. */
fo_error fo_cuda_obstacle(void);

#ifdef __cplusplus
}
#endif
