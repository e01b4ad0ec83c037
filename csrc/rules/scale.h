/* Not an optimizer: the parameter becomes a multiple of its staged gradient. With a gradient as its
 * own parameter, this is clipping. */
#pragma once

#include "rules/rule.h"

FO_OPTIONS(scale, in_place);
FO_NO_STATES(scale);
FO_RULE(scale, 0);

typedef struct {
    real factor;
} scale_coefficients;

FO_INLINE void scale_prepare(scale_coefficients *c, const scale_options *o, fo_progress *at) {
    c->factor = at->lr;
    at->idle = o->in_place != 0 && at->lr == 1 && at->gradient_scale == 1;
}

FO_INLINE void scale_update(const scale_coefficients *c, vec *param, vec grad, scale_state *s) {
    *param = c->factor * grad;
}
