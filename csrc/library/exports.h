/* Comes first in each file that may define a part of the C API. All other symbols stay hidden. */
#pragma once

#pragma GCC visibility push(default)
#include "fused_optim/fused_optim.h"
#pragma GCC visibility pop
