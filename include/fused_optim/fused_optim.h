/* The C API. Most callers need only fo_step, which checks a step and runs it as jobs. */
#pragma once

#include "fused_optim/job.h"
#include "fused_optim/library.h"
#include "fused_optim/rules.h"
#include "fused_optim/step.h"
