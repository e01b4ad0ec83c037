/* Stands in for a GPU's grid: blocks run one at a time, in a different order at each launch. */
#pragma once

#include "cuda/launch.h"

/* Tests read and set these. */
extern int64_t fo_host_launches;
extern int64_t
    fo_host_edge_blocks; /* if not negative, chunk kernels run only so many at each end */

typedef void block_function(const fo_plan *plan, const fo_task *task, int64_t block);

/* What the chunk kernels have read and written. */
extern int64_t fo_host_bytes;

fo_error run_grid(fo_grid grid, block_function *run, const fo_plan *plan, const fo_task *task);
