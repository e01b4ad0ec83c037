/* Chooses the compiled layout that serves a tensor. */
#pragma once

#include "core/plan.h"

/* Whether the gradient has the parameter's format, and all state has the given one. */
static inline bool has_formats(const fo_tensor *tensor, int state_format) {
    bool all = tensor->format[FO_GRAD] == tensor->format[FO_PARAM];
    for (int array = FO_STATE; array < FO_ACCUMULATOR; array++)
        all &= !tensor->data[array] || tensor->format[array] == state_format;
    return all;
}

static inline int layout_of(const fo_job *job, const fo_tensor *tensor) {
    const fo_stages *stages = &job->stages;
    const int format = tensor->format[FO_PARAM];
    if (format == FO_F64) return FO_LAYOUT_f64;
    const bool staged = (stages->grad_scale && !stages->keep_grads) ||
                        stages->max_grad_value != 0 ||
                        (tensor->arrays & (FO_BIT(FO_ACCUMULATOR) | FO_BIT(FO_AVERAGE)));
    if (staged || tensor->sparse || !tensor->data[FO_GRAD] ||
        !has_formats(tensor, format == FO_BF16 ? FO_BF16 : FO_F32))
        return FO_LAYOUT_mixed;
    if (format == FO_F32) return FO_LAYOUT_f32;
    if (format == FO_F16) return tensor->data[FO_MASTER] ? FO_LAYOUT_mixed : FO_LAYOUT_f16;
    /* A CPU loads fp32 factors as it does any array, and expands int8 state outside its kernels. */
    const bool on_cpu = !job->backend->uploads;
    if (on_cpu && tensor->data[FO_ROW_MEANS]) return FO_LAYOUT_mixed;
    return tensor->data[FO_MASTER] || (tensor->compact && !on_cpu) ? FO_LAYOUT_compact
                                                                   : FO_LAYOUT_bf16;
}
