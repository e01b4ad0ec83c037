/* NovoGrad (Ginsburg et al., 2019), in apex's form: one running gradient norm for each tensor. */
#pragma once

#include "rules/rule.h"

/* `norm_type` is 2, or 0 for the largest magnitude. */
FO_OPTIONS(novograd, beta1, beta2, eps, decay, bias_correction, grad_averaging, reg_inside_moment,
           norm_type, init_zero);
FO_STATES(novograd, exp_avg);
FO_RULE(novograd, 0, .scalars = {"exp_avg_norm"},
        .operand[FO_SCALAR].least_precision = FO_AS_THE_WEIGHTS);

typedef struct {
    fo_decay first;
    real grad_scale, grad_decay, step_size, step_decay;
    bool by_largest;
} novograd_coefficients;

FO_INLINE void novograd_prepare(novograd_coefficients *c, const novograd_options *o,
                                fo_progress *at) {
    c->first = decay_by(o->beta1);
    if (o->grad_averaging == 0) c->first.gain = 1;
    c->by_largest = o->norm_type == 0;
    at->measured = FO_BIT(FO_GRAD);
}

FO_INLINE void novograd_measure(const novograd_coefficients *c, vec param, vec grad,
                                novograd_state *s, vec_sums *sums) {
    if (c->by_largest) sums->largest = vec_max(sums->largest, vec_abs(grad));
    else add_square(sums, grad);
}

FO_INLINE void novograd_conclude(novograd_coefficients *c, const novograd_options *o,
                                 fo_progress *at, const fo_sums *sums, double size) {
    const double now = c->by_largest ? sums->largest : sums_norm(sums);
    const double before = at->step == 1 && o->init_zero == 0 ? now : at->scalar[0];
    const double norm = at->scalar[0] =
        c->by_largest ? o->beta2 * before + (1 - o->beta2) * now
                      : sqrt(o->beta2 * before * before + (1 - o->beta2) * now * now);

    const bool corrects = o->bias_correction != 0, inside = o->reg_inside_moment != 0;
    const double divisor =
        norm / (corrects ? sqrt(bias_correction(o->beta2, at->step)) : 1) + o->eps;
    c->grad_scale = inside ? 1 / divisor : 1;
    c->grad_decay = inside ? o->decay : 0;
    c->step_size =
        at->lr / (corrects ? bias_correction(o->beta1, at->step) : 1) / (inside ? 1 : divisor);
    c->step_decay = inside ? 0 : at->lr * o->decay;
}

FO_INLINE void novograd_update(const novograd_coefficients *c, vec *param, vec grad,
                               novograd_state *s) {
    s->exp_avg = decayed(c->first, s->exp_avg, c->grad_scale * grad + c->grad_decay * *param);
    *param -= c->step_size * s->exp_avg + c->step_decay * *param;
}
