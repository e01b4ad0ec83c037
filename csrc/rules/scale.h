/* Not an optimizer: the parameter becomes a multiple of its staged gradient. With a gradient as its
 * own parameter, this is clipping. */
#pragma once

#include "rules/rule.h"

/* With a `least_norm`, it also divides by that or by the root of `squares`, whichever is larger. */
FO_OPTIONS(scale, in_place, idle_at_zero, least_norm, squares);
FO_NO_STATES(scale);
FO_RULE(scale, 0);

typedef struct {
    real factor;
} scale_coefficients;

FO_INLINE void scale_prepare(scale_coefficients *c, const scale_options *o, fo_progress *at) {
    c->factor = at->lr / (o->least_norm > 0 ? fmax(o->least_norm, sqrt(o->squares)) : 1);
    at->ignores_param = true;
    at->idle = (o->in_place != 0 && at->lr == 1 && at->gradient_scale == 1) ||
               (o->idle_at_zero != 0 && at->lr == 0);
}

FO_INLINE void scale_update(const scale_coefficients *c, vec *param, vec grad, scale_state *s) {
    *param = c->factor * grad;
}
