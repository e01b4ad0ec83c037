/* What a job keeps between its phases. */
#pragma once

#include "core/plan.h"

/* Host memory starts with this. The tables follow, and are mirrored in device memory. */
typedef struct {
    fo_plan plan;
    fo_segment segments[FO_LAYOUT_COUNT];
    fo_upload pending;
    bool applies, has_sums;
} schedule;

static inline bool needs_norm(const fo_stages *stages) {
    return stages->max_grad_norm != 0 || stages->skip_nonfinite;
}

static inline bool has_row_tasks(const fo_job *job) {
    const fo_rule *rule = fo_rules[job->rule];
    return (rule->traits & FO_ROW_STATE) && !(job->backend->updates_by_rows && needs_one_row(rule));
}

void fo_make_schedule(const fo_job *job);
