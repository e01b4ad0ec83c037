/* Not an optimizer: moves values between a parameter and a state, and so between storage formats.
 */
#pragma once

#include "rules/rule.h"

FO_OPTIONS(recode, into_state);
FO_STATES(recode, stored);
FO_RULE(recode, 0);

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

/* The same for a state that its rule divides by, whose int8 codes have no sign. */
FO_OPTIONS(recode_divisor, into_state);
FO_STATES(recode_divisor, stored);
FO_RULE(recode_divisor, FO_DIVISOR(recode_divisor, stored));

typedef recode_coefficients recode_divisor_coefficients;

FO_INLINE void recode_divisor_prepare(recode_coefficients *c, const recode_divisor_options *o,
                                      fo_progress *at) {
    c->into_state = o->into_state != 0;
}

FO_INLINE void recode_divisor_update(const recode_coefficients *c, vec *param, vec grad,
                                     recode_divisor_state *s) {
    if (c->into_state) s->stored = *param;
    else *param = s->stored;
}
