/* Not an optimizer: moves values between a parameter and a state, and so between storage formats.
 */
#pragma once

#include "rules/rule.h"

FO_OPTIONS(recode, into_state);
FO_STATES(recode, stored);
FO_RULE(recode, FO_DIVISOR(recode, stored));

typedef struct {
    bool into_state;
} recode_coefficients;

FO_INLINE void recode_prepare(recode_coefficients *c, const recode_options *o, fo_progress *at) {
    c->into_state = o->into_state != 0;
}

FO_INLINE void recode_update(const recode_coefficients *c, vec *param, vec grad, recode_state *s) {
    if (c->into_state) s->stored = *param;
    else *param = s->stored;
}
