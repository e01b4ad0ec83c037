/* StableAdamW (Wortsman et al., 2023), in optimi's form: AdamW whose lr is cut for a tensor with
 * gradients larger than its second moment expects. The moments are stored without bias. */
#pragma once

#include "rules/rule.h"

/* With `decouple_lr` the decay follows lr / `max_lr`. `step` is the group's. */
FO_OPTIONS(stable_adamw, beta1, beta2, eps, decouple_lr, max_lr, step_is_counted, step);
FO_STATES(stable_adamw, exp_avg, exp_avg_sq);
FO_RULE(stable_adamw, FO_CARRIES_FROM(stable_adamw, step) | FO_DIVISOR(stable_adamw, exp_avg_sq));

typedef struct {
    fo_decay first, second;
    real eps, least_square, lr, shrink;
} stable_adamw_coefficients;

FO_INLINE void stable_adamw_carry(stable_adamw_options *o, const fo_progress *at) {
    if (o->step_is_counted == 0) o->step += 1;
}

FO_INLINE fo_decay unbiased_decay(double beta, double step) {
    return decay_by(1 - (1 - beta) / bias_correction(beta, step));
}

FO_INLINE void stable_adamw_prepare(stable_adamw_coefficients *c,
                                    const stable_adamw_options *before, fo_progress *at) {
    stable_adamw_options o = *before;
    stable_adamw_carry(&o, at);
    c->first = unbiased_decay(o.beta1, o.step);
    c->second = unbiased_decay(o.beta2, o.step);
    c->eps = o.eps;
    /* Even without an eps, an element with no gradient must not add 0 / 0 to the sum. */
    c->least_square = fmax(o.eps * o.eps, FO_DOUBLE ? 0x1p-1022 : 0x1p-126);
    at->decay = 0; /* it follows the lr that conclude finds */
    at->measured = FO_STATE_BIT(stable_adamw, exp_avg_sq);
}

FO_INLINE void stable_adamw_measure(const stable_adamw_coefficients *c, vec param, vec grad,
                                    stable_adamw_state *s, vec_sums *sums) {
    const vec expected = decayed_square(c->second, s->exp_avg_sq, grad);
    sums->first += grad * grad / vec_at_least(expected, c->least_square);
    sums->second += 1;
}

FO_INLINE void stable_adamw_conclude(stable_adamw_coefficients *c, const stable_adamw_options *o,
                                     fo_progress *at, const fo_sums *sums, double size) {
    const double lr = at->lr / fmax(1.0, sqrt(sums->first / sums->second));
    c->lr = lr;
    c->shrink = 1 - (o->decouple_lr != 0 ? lr / o->max_lr : lr) * at->decay;
}

FO_INLINE void stable_adamw_update(const stable_adamw_coefficients *c, vec *param, vec grad,
                                   stable_adamw_state *s) {
    s->exp_avg = decayed(c->first, s->exp_avg, grad);
    s->exp_avg_sq = decayed_square(c->second, s->exp_avg_sq, grad);
    *param = c->shrink * *param - c->lr * s->exp_avg / (vec_sqrt(s->exp_avg_sq) + c->eps);
}
