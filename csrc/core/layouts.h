/* Chooses the compiled layout that serves a tensor. */
#pragma once

#include "core/plan.h"

/* Whether the gradient has the parameter's format, and all state has the given one. int8 goes with
 * bf16. */
static inline bool has_formats(const fo_tensor *tensor, int state_format) {
    bool all = tensor->format[FO_GRAD] == tensor->format[FO_PARAM];
    for (int array = FO_STATE; array < FO_ACCUMULATOR; array++)
        all &= !(tensor->arrays & FO_BIT(array)) ||
               (tensor->blocked & FO_BIT(array) ? FO_BF16 : tensor->format[array]) == state_format;
    return all;
}

static inline int layout_of(const fo_job *job, const fo_tensor *tensor) {
    const fo_stages *stages = &job->stages;
    const int format = tensor->format[FO_PARAM];
    if (format == FO_F64) return FO_LAYOUT_f64;
    /* Its scratch arrays have formats of their own, and its sums must keep the tensors' order. */
    if (fo_rules[job->rule]->kind == FO_EXTERNAL_DIRECTION) return FO_LAYOUT_mixed;
    const bool staged = (stages->grad_scale && !stages->keep_grads) ||
                        stages->max_grad_value != 0 ||
                        (tensor->arrays & (FO_BIT(FO_ACCUMULATOR) | FO_BIT(FO_AVERAGE)));
    /* Summed into tiles, the entries of a gradient that covers all the work are like any other. */
    const bool sparse =
        tensor->sparse && (job->backend->sums_entries_first ||
                           !covers_only_rows(tensor, sparse_of(job->sparse, tensor)));
    if (staged || sparse || !tensor->data[FO_GRAD] ||
        !has_formats(tensor, format == FO_BF16 ? FO_BF16 : FO_F32))
        return FO_LAYOUT_mixed;
    if (format == FO_F32) return FO_LAYOUT_f32;
    if (format == FO_F16) return tensor->data[FO_MASTER] ? FO_LAYOUT_mixed : FO_LAYOUT_f16;
    /* Through tiles, fp32 factors load as any array does. */
    if (tensor->form == FO_MATRICES && !job->backend->loads_factors) return FO_LAYOUT_mixed;
    return tensor->data[FO_MASTER] || tensor->blocked ? FO_LAYOUT_bf16plus : FO_LAYOUT_bf16;
}
