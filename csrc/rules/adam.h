/* Adam (Kingma and Ba, 2015), with AMSGrad (Reddi et al., 2018). Decoupled decay makes it AdamW. */
#pragma once

#include "rules/caution.h"

/* `eps_before_correction` adds eps to the uncorrected root, as Keras and SparseAdam do. */
FO_OPTIONS(adam, beta1, beta2, eps, amsgrad, eps_before_correction, no_bias_correction);
FO_STATES(adam, exp_avg, exp_avg_sq, max_exp_avg_sq);
#define ADAM_TRAITS                                                  \
    FO_DIVISOR(adam, exp_avg_sq) | FO_DIVISOR(adam, max_exp_avg_sq), \
        FO_ABOUT(adam, max_exp_avg_sq).only_with = FO_OPTION(adam, amsgrad)
FO_RULE(adam, ADAM_TRAITS);
FO_VARIANT(cautious_adam, adam, ADAM_TRAITS);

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

/* Advances the moments, and gives the divisor. */
FO_INLINE vec adam_advance(const adam_coefficients *c, vec grad, adam_state *s) {
    s->exp_avg = decayed(c->first, s->exp_avg, grad);
    s->exp_avg_sq = decayed_square(c->second, s->exp_avg_sq, grad);
    vec second_moment = s->exp_avg_sq;
    if (c->amsgrad) second_moment = s->max_exp_avg_sq = vec_max(s->max_exp_avg_sq, second_moment);
    return vec_sqrt(second_moment) * c->root_correction + c->eps;
}

FO_INLINE void adam_update(const adam_coefficients *c, vec *param, vec grad, adam_state *s) {
    const vec divisor = adam_advance(c, grad, s);
    *param -= c->step_size * s->exp_avg / divisor;
}

typedef struct {
    adam_coefficients adam;
    real gain;
} cautious_adam_coefficients;

FO_INLINE void cautious_adam_prepare(cautious_adam_coefficients *c, const adam_options *o,
                                     fo_progress *at) {
    adam_prepare(&c->adam, o, at);
    at->measured = FO_STATE_BIT(adam, exp_avg);
}

FO_INLINE void cautious_adam_measure(const cautious_adam_coefficients *c, vec param, vec grad,
                                     adam_state *s, vec_sums *sums) {
    count_agreement(sums, decayed(c->adam.first, s->exp_avg, grad), grad);
}

FO_INLINE void cautious_adam_conclude(cautious_adam_coefficients *c, const adam_options *o,
                                      fo_progress *at, const fo_sums *sums, double size) {
    c->gain = caution_gain(sums);
}

FO_INLINE void cautious_adam_update(const cautious_adam_coefficients *c, vec *param, vec grad,
                                    adam_state *s) {
    const vec divisor = adam_advance(&c->adam, grad, s);
    *param -= c->adam.step_size * with_caution(c->gain, s->exp_avg, grad) / divisor;
}
