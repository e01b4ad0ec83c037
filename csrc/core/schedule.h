/* What a job keeps between its phases. */
#pragma once

#include "core/plan.h"

/* Host memory starts with this. The tables follow, and are mirrored in device memory. */
typedef struct {
    fo_plan plan;
    fo_segment segments[FO_LAYOUT_COUNT];
    fo_upload pending;
    bool applies;
} schedule;

void fo_make_schedule(const fo_job *job);
