/* Rprop (Riedmiller and Braun, 1993): a step grows while its gradient keeps its sign. */
#pragma once

#include "rules/rule.h"

/* With `starts_at_lr`, the first update takes the lr of its own time as the step size. State may be
 * older than that update, if calls before it were skipped or only accumulated. */
FO_OPTIONS(rprop, eta_minus, eta_plus, step_size_min, step_size_max, starts_at_lr);
FO_STATES(rprop, prev, step_size);
FO_RULE(rprop, 0, .zero_grad = FO_ZERO_KEEPS_PARAM,
        /* Neighbours differ by more than the range of a block of int8. */
        FO_ABOUT(rprop, step_size) = {.least_precision = FO_16_BITS, .start_key = "lr"});

typedef struct {
    real shrink, grow, smallest, largest, lr;
    bool starts;
} rprop_coefficients;

FO_INLINE void rprop_prepare(rprop_coefficients *c, const rprop_options *o, fo_progress *at) {
    c->shrink = o->eta_minus;
    c->grow = o->eta_plus;
    c->smallest = o->step_size_min;
    c->largest = o->step_size_max;
    c->lr = at->lr;
    c->starts = o->starts_at_lr != 0 && at->step == 1;
}

FO_INLINE void rprop_update(const rprop_coefficients *c, vec *param, vec grad, rprop_state *s) {
    if (c->starts) s->step_size = vec_splat(c->lr);
    const vec agreement = grad * s->prev;
    const vec factor = vec_select(agreement > 0, vec_splat(c->grow),
                                  vec_select(agreement < 0, vec_splat(c->shrink), vec_splat(1)));
    s->step_size = vec_clamp(s->step_size * factor, c->smallest, c->largest);
    s->prev = vec_select(agreement < 0, vec_splat(0), grad);
    *param -= vec_sign(s->prev) * s->step_size;
}
