/* Adam (Kingma and Ba, 2015), with AMSGrad (Reddi et al., 2018). Decoupled decay makes it AdamW. */
#pragma once

#include "rules/rule.h"

/* `eps_before_correction` adds eps to the uncorrected root, as Keras and SparseAdam do. */
FO_OPTIONS(adam, beta1, beta2, eps, amsgrad, eps_before_correction, no_bias_correction);
FO_STATES(adam, exp_avg, exp_avg_sq, max_exp_avg_sq);
FO_RULE(adam, FO_DIVISOR(adam, exp_avg_sq) | FO_DIVISOR(adam, max_exp_avg_sq),
        FO_ABOUT(adam, max_exp_avg_sq).only_with = FO_OPTION(adam, amsgrad));

typedef struct {
    fo_decay first, second;
    real step_size, root_correction, eps;
    bool amsgrad;
} adam_coefficients;

FO_INLINE void adam_prepare(adam_coefficients *c, const adam_options *o, fo_progress *at) {
    c->first = decay_by(o->beta1);
    c->second = decay_by(o->beta2);
    const bool corrects = o->no_bias_correction == 0;
    const double root_correction = corrects ? 1 / sqrt(bias_correction(o->beta2, at->step)) : 1;
    c->step_size = at->lr / (corrects ? bias_correction(o->beta1, at->step) : 1);
    c->root_correction = root_correction;
    c->eps = o->eps * (o->eps_before_correction != 0 ? root_correction : 1);
    c->amsgrad = o->amsgrad != 0;
}

FO_INLINE void adam_update(const adam_coefficients *c, vec *param, vec grad, adam_state *s) {
    s->exp_avg = decayed(c->first, s->exp_avg, grad);
    s->exp_avg_sq = decayed_square(c->second, s->exp_avg_sq, grad);
    vec second_moment = s->exp_avg_sq;
    if (c->amsgrad) second_moment = s->max_exp_avg_sq = vec_max(s->max_exp_avg_sq, second_moment);
    *param -= c->step_size * s->exp_avg / (vec_sqrt(second_moment) * c->root_correction + c->eps);
}
