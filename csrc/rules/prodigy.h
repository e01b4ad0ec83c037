/* Prodigy (Mishchenko and Defazio, 2024): Adam whose step is scaled by d, an estimate of the
 * distance from the first weights `p0` to the solution. There is one d for the whole model. */
#pragma once

#include "rules/rule.h"

/* A negative `beta3` stands for the root of beta2. */
FO_OPTIONS(prodigy, eps, safeguard_warmup, beta1, beta2, beta3, use_bias_correction, d0, d_coef,
           growth_rate, d, d_max, d_numerator, d_denom, d_hat, k);
FO_STATES(prodigy, exp_avg, exp_avg_sq, s, p0);
FO_RULE(prodigy,
        FO_SUMS_OVER_ALL | FO_CARRIES_FROM(prodigy, d) | FO_DIVISOR(prodigy, exp_avg_sq) |
            FO_ONLY_MEASURED(prodigy, p0),
        .first_shared = FO_OPTION(prodigy, beta1),
        FO_ABOUT(prodigy, exp_avg).only_with = FO_OPTION(prodigy, beta1),
        /* Noise would add to the sum of its magnitudes. */
        FO_ABOUT(prodigy, s).least_precision = FO_16_BITS,
        FO_ABOUT(prodigy, p0) = {.least_precision = FO_AS_THE_WEIGHTS, .starts_as_param = true});

typedef struct {
    fo_decay first, second, third;
    real progress_weight, step_size, eps, shrink;
    bool starts;
} prodigy_coefficients;

FO_INLINE double prodigy_beta3(const prodigy_options *o) {
    return o->beta3 < 0 ? sqrt(o->beta2) : o->beta3;
}

FO_INLINE double prodigy_step_size(const prodigy_options *o, double lr) {
    if (o->use_bias_correction == 0) return o->d * lr;
    return o->d * lr * sqrt(bias_correction(o->beta2, o->k + 1)) /
           bias_correction(o->beta1, o->k + 1);
}

FO_INLINE void prodigy_prepare(prodigy_coefficients *c, const prodigy_options *o, fo_progress *at) {
    const bool learns = at->lr > 0;
    const double step_size = prodigy_step_size(o, at->lr), growth = o->d / o->d0;
    c->first = decay_by(learns ? o->beta1 : 1);
    c->first.gain = learns ? o->d * (1 - o->beta1) : 0;
    c->second = decay_by(learns ? o->beta2 : 1);
    c->second.gain = learns ? o->d * o->d * (1 - o->beta2) : 0;
    c->third = decay_by(learns ? prodigy_beta3(o) : 1);
    c->third.gain = learns ? growth * (o->safeguard_warmup != 0 ? o->d : step_size) : 0;
    c->progress_weight = growth * step_size;
    /* The weights may have been replaced since p0 was made. */
    c->starts = at->step == 1;
    if (!c->starts) at->unchanged = FO_STATE_BIT(prodigy, p0);
    at->measured = FO_BIT(FO_PARAM) | FO_STATE_BIT(prodigy, s) | FO_STATE_BIT(prodigy, p0);
    at->decay = 0; /* it follows d */
}

FO_INLINE void prodigy_measure(const prodigy_coefficients *c, vec param, vec grad, prodigy_state *s,
                               vec_sums *sums) {
    if (c->third.gain == 0) return;
    if (!c->starts) sums->first += c->progress_weight * grad * (s->p0 - param);
    sums->second += vec_abs(decayed(c->third, s->s, grad));
}

/* Nothing counts until there has been a gradient. */
FO_INLINE void prodigy_carry(prodigy_options *o, const fo_progress *at) {
    if (at->totals->second == 0) return;
    o->d_numerator = prodigy_beta3(o) * o->d_numerator + at->totals->first;
    o->d_denom = at->totals->second;
    o->d_hat = o->d_coef * o->d_numerator / o->d_denom;
    if (o->d == o->d0) o->d = fmax(o->d, o->d_hat);
    o->d_max = fmax(o->d_max, o->d_hat);
    o->d = fmin(o->d_max, o->d * o->growth_rate);
    o->k += 1;
}

FO_INLINE void prodigy_conclude(prodigy_coefficients *c, const prodigy_options *o, fo_progress *at,
                                const fo_sums *sums, double size) {
    prodigy_options next = *o;
    prodigy_carry(&next, at);
    const double step_size = next.k == o->k ? 0 : prodigy_step_size(o, at->lr);
    c->step_size = step_size;
    c->shrink = 1 - step_size * at->decay;
    c->eps = next.d * o->eps;
    if (o->beta1 == 0) c->first.gain = next.d;
}

FO_INLINE void prodigy_update(const prodigy_coefficients *c, vec *param, vec grad,
                              prodigy_state *s) {
    s->p0 = *param;
    s->s = decayed(c->third, s->s, grad);
    s->exp_avg = decayed(c->first, s->exp_avg, grad);
    s->exp_avg_sq = decayed_square(c->second, s->exp_avg_sq, grad);
    *param = c->shrink * *param - c->step_size * s->exp_avg / (vec_sqrt(s->exp_avg_sq) + c->eps);
}
