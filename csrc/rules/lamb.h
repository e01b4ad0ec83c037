/* LAMB (You et al., 2020), in apex's form: Adam's direction, scaled to each tensor's norm. */
#pragma once

#include "rules/rule.h"

/* `decay` is part of the direction: added to it with `adam_w_mode`, else to the gradient. */
FO_OPTIONS(lamb, beta1, beta2, eps, decay, bias_correction, grad_averaging, adam_w_mode,
           use_nvlamb);
FO_STATES(lamb, exp_avg, exp_avg_sq);
FO_RULE(lamb, FO_ADVANCES_EARLY | FO_DIVISOR(lamb, exp_avg_sq));

typedef struct {
    fo_decay first, second;
    real first_correction, root_correction, eps, grad_decay, direction_decay, step_size;
} lamb_coefficients;

FO_INLINE void lamb_prepare(lamb_coefficients *c, const lamb_options *o, fo_progress *at) {
    const bool corrects = o->bias_correction != 0;
    c->first = decay_by(o->beta1);
    if (o->grad_averaging == 0) c->first.gain = 1;
    c->second = decay_by(o->beta2);
    c->first_correction = corrects ? 1 / bias_correction(o->beta1, at->step) : 1;
    c->root_correction = corrects ? 1 / sqrt(bias_correction(o->beta2, at->step)) : 1;
    c->eps = o->eps;
    c->grad_decay = o->adam_w_mode != 0 ? 0 : o->decay;
    c->direction_decay = o->adam_w_mode != 0 ? o->decay : 0;
}

/* Both passes compute this, so it is never stored. */
FO_INLINE vec lamb_direction(const lamb_coefficients *c, vec param, vec grad, lamb_state *s) {
    grad += c->grad_decay * param;
    s->exp_avg = decayed(c->first, s->exp_avg, grad);
    s->exp_avg_sq = decayed_square(c->second, s->exp_avg_sq, grad);
    return c->first_correction * s->exp_avg /
               (vec_sqrt(s->exp_avg_sq) * c->root_correction + c->eps) +
           c->direction_decay * param;
}

FO_INLINE void lamb_measure(const lamb_coefficients *c, vec param, vec grad, lamb_state *s,
                            vec_sums *sums) {
    const vec direction = lamb_direction(c, param, grad, s);
    sums->first += param * param;
    sums->second += direction * direction;
}

FO_INLINE void lamb_conclude(lamb_coefficients *c, const lamb_options *o, fo_progress *at,
                             const fo_sums *sums, double size) {
    const bool trusts =
        (o->decay != 0 || o->use_nvlamb != 0) && sums->first != 0 && sums->second != 0;
    c->step_size = at->lr * (trusts ? sqrt(sums->first / sums->second) : 1);
    if (at->state_is_advanced) c->first = c->second = decay_by(1);
}

FO_INLINE void lamb_update(const lamb_coefficients *c, vec *param, vec grad, lamb_state *s) {
    *param -= c->step_size * lamb_direction(c, *param, grad, s);
}
