/* Schedule-free SGD and AdamW (Defazio et al., 2024). `z` takes plain steps, and x is its weighted
 * average. Only y = beta1 * x + (1 - beta1) * z is stored besides, as the parameter. */
#pragma once

#include "rules/rule.h"

/* `adaptive` divides the gradient by the root of its second moment. */
FO_OPTIONS(schedule_free, beta1, adaptive, beta2, eps, warmup_steps, r, weight_lr_power,
           step_is_counted, k, weight_sum, lr_max, scheduled_lr);
FO_STATES(schedule_free, z, exp_avg_sq);
FO_RULE(schedule_free, FO_CARRIES_FROM(schedule_free, k) | FO_DIVISOR(schedule_free, exp_avg_sq),
        FO_ABOUT(schedule_free, z) = {.least_precision = FO_AS_THE_WEIGHTS,
                                      .starts_as_param = true},
        FO_ABOUT(schedule_free, exp_avg_sq).only_with = FO_OPTION(schedule_free, adaptive));

typedef struct {
    fo_decay second;
    real root_correction, eps, decay, share, y_step_size, z_step_size;
    bool adaptive, starts;
} schedule_free_coefficients;

/* Of the newest z in the average. */
FO_INLINE double schedule_free_weight(const schedule_free_options *o) {
    return pow(o->k, o->r) * pow(o->lr_max, o->weight_lr_power);
}

FO_INLINE void schedule_free_carry(schedule_free_options *o, const fo_progress *at) {
    if (o->step_is_counted != 0) return;
    o->scheduled_lr = at->lr * (o->k < o->warmup_steps ? (o->k + 1) / o->warmup_steps : 1);
    o->k += 1;
    o->lr_max = fmax(o->lr_max, o->scheduled_lr);
    o->weight_sum += schedule_free_weight(o);
}

FO_INLINE void schedule_free_prepare(schedule_free_coefficients *c,
                                     const schedule_free_options *before, fo_progress *at) {
    schedule_free_options o = *before;
    schedule_free_carry(&o, at);
    const double share = o.weight_sum == 0 ? 0 : schedule_free_weight(&o) / o.weight_sum;
    c->share = share;
    c->y_step_size = o.scheduled_lr * (1 - o.beta1 * (1 - share));
    c->z_step_size = o.scheduled_lr;
    c->adaptive = o.adaptive != 0;
    c->second = decay_by(o.beta2);
    c->root_correction = 1 / sqrt(bias_correction(o.beta2, o.k));
    c->eps = o.eps;
    /* The weights may have been replaced since z was made. */
    c->starts = at->step == 1;
    c->decay = at->decay;
    at->decay = 0;
}

FO_INLINE void schedule_free_update(const schedule_free_coefficients *c, vec *y, vec grad,
                                    schedule_free_state *s) {
    if (c->starts) s->z = *y;
    if (c->adaptive) {
        s->exp_avg_sq = decayed_square(c->second, s->exp_avg_sq, grad);
        grad /= vec_sqrt(s->exp_avg_sq) * c->root_correction + c->eps;
    }
    grad += c->decay * *y;
    *y += c->share * (s->z - *y) - c->y_step_size * grad;
    s->z -= c->z_step_size * grad;
}
