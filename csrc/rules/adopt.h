/* ADOPT (Taniguchi et al., 2024), in timm's form: a gradient is divided by the second moment from
 * before it, and only then averaged. The first update just starts that moment. */
#pragma once

#include "rules/caution.h"

/* A NaN `clip_exp` is no clipping. Decoupled decay is scaled by lr / `max_lr`, if that is given. */
FO_OPTIONS(adopt, beta1, beta2, eps, clip_exp, corrected_weight_decay, max_lr);
FO_STATES(adopt, exp_avg, exp_avg_sq);
FO_RULE(adopt, FO_DIVISOR(adopt, exp_avg_sq));
FO_VARIANT(cautious_adopt, adopt, FO_DIVISOR(adopt, exp_avg_sq));

typedef struct {
    fo_decay first, second;
    real lr, eps, limit, gain;
    bool starts;
} adopt_coefficients, cautious_adopt_coefficients;

FO_INLINE void adopt_prepare(adopt_coefficients *c, const adopt_options *o, fo_progress *at) {
    const bool starts = c->starts = at->step == 1;
    c->first = decay_by(o->beta1);
    c->second = decay_by(starts ? 0 : o->beta2);
    c->lr = at->lr;
    c->eps = o->eps;
    c->limit = isnan(o->clip_exp) ? INFINITY : pow(at->step - 1, o->clip_exp);
    if (o->corrected_weight_decay != 0) at->decay *= at->lr / o->max_lr;
    if (starts) at->decay = 0;
}

FO_INLINE vec adopt_direction(const adopt_coefficients *c, vec grad, adopt_state *s) {
    const vec normed = grad / vec_at_least(vec_sqrt(s->exp_avg_sq), c->eps);
    s->exp_avg_sq = decayed_square(c->second, s->exp_avg_sq, grad);
    const vec sample = c->starts ? vec_splat(0) : vec_clamp(normed, -c->limit, c->limit);
    return s->exp_avg = decayed(c->first, s->exp_avg, sample);
}

FO_INLINE void adopt_update(const adopt_coefficients *c, vec *param, vec grad, adopt_state *s) {
    *param -= c->lr * adopt_direction(c, grad, s);
}

FO_INLINE void cautious_adopt_prepare(adopt_coefficients *c, const adopt_options *o,
                                      fo_progress *at) {
    adopt_prepare(c, o, at);
    at->measured = FO_STATE_BIT(adopt, exp_avg) | FO_STATE_BIT(adopt, exp_avg_sq);
}

FO_INLINE void cautious_adopt_measure(const adopt_coefficients *c, vec param, vec grad,
                                      adopt_state *s, vec_sums *sums) {
    count_agreement(sums, adopt_direction(c, grad, s), grad);
}

FO_INLINE void cautious_adopt_conclude(adopt_coefficients *c, const adopt_options *o,
                                       fo_progress *at, const fo_sums *sums, double size) {
    c->gain = caution_gain(sums);
}

FO_INLINE void cautious_adopt_update(const adopt_coefficients *c, vec *param, vec grad,
                                     adopt_state *s) {
    *param -= c->lr * with_caution(c->gain, adopt_direction(c, grad, s), grad);
}
