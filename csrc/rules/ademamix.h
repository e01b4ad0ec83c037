/* AdEMAMix (Pagliardini et al., 2024): AdamW with a second, much slower momentum. */
#pragma once

#include "rules/rule.h"

/* `alpha` and `beta3` warm up over `t_alpha` and `t_beta3` updates, unless those are 0. */
FO_OPTIONS(ademamix, beta1, beta2, beta3, alpha, t_alpha, t_beta3, eps);
FO_STATES(ademamix, exp_avg, exp_avg_slow, exp_avg_sq);
FO_RULE(ademamix, FO_DIVISOR(ademamix, exp_avg_sq),
        /* It remembers thousands of roundings. */
        FO_ABOUT(ademamix, exp_avg_slow).least_precision = FO_16_BITS);

typedef struct {
    fo_decay fast, slow, second;
    real fast_step_size, slow_step_size, root_correction, eps;
} ademamix_coefficients;

/* The half-life grows in a straight line, from that of beta1. */
FO_INLINE double ademamix_beta3(const ademamix_options *o, double step) {
    if (step >= o->t_beta3) return o->beta3;
    const double done = step / o->t_beta3;
    return fmin(exp(1 / ((1 - done) / log(o->beta1) + done / log(o->beta3))), o->beta3);
}

FO_INLINE void ademamix_prepare(ademamix_coefficients *c, const ademamix_options *o,
                                fo_progress *at) {
    c->fast = decay_by(o->beta1);
    c->slow = decay_by(ademamix_beta3(o, at->step));
    c->second = decay_by(o->beta2);
    c->fast_step_size = at->lr / bias_correction(o->beta1, at->step);
    c->slow_step_size = at->lr * o->alpha * (at->step < o->t_alpha ? at->step / o->t_alpha : 1);
    c->root_correction = 1 / sqrt(bias_correction(o->beta2, at->step));
    c->eps = o->eps;
}

FO_INLINE void ademamix_update(const ademamix_coefficients *c, vec *param, vec grad,
                               ademamix_state *s) {
    s->exp_avg = decayed(c->fast, s->exp_avg, grad);
    s->exp_avg_slow = decayed(c->slow, s->exp_avg_slow, grad);
    s->exp_avg_sq = decayed_square(c->second, s->exp_avg_sq, grad);
    *param -= (c->fast_step_size * s->exp_avg + c->slow_step_size * s->exp_avg_slow) /
              (vec_sqrt(s->exp_avg_sq) * c->root_correction + c->eps);
}
