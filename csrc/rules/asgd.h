/* Averaged SGD (Polyak and Juditsky, 1992), with torch's schedules for the rate and the average. */
#pragma once

#include "rules/rule.h"

FO_OPTIONS(asgd, lambd, alpha, t0);
FO_STATES(asgd, ax);
FO_RULE(asgd, 0, FO_ABOUT(asgd, ax).least_precision = FO_AS_THE_WEIGHTS, .scalars = {"eta", "mu"},
        .operand[FO_SCALAR].start_key = "lr", .operand[FO_SCALAR + 1].start = 1);

typedef struct {
    real eta, shrink, mu;
} asgd_coefficients;

FO_INLINE void asgd_prepare(asgd_coefficients *c, const asgd_options *o, fo_progress *at) {
    /* Each update uses the rates that the one before it left. */
    const double eta = at->step == 1 ? as_stored(at, at->lr) : at->scalar[0];
    c->eta = eta;
    c->shrink = 1 - o->lambd * eta;
    c->mu = at->scalar[1];
    at->scalar[0] = at->lr / pow(1 + o->lambd * at->lr * at->step, o->alpha);
    at->scalar[1] = 1 / fmax(1.0, at->step - o->t0);
}

FO_INLINE void asgd_update(const asgd_coefficients *c, vec *param, vec grad, asgd_state *s) {
    *param = c->shrink * *param - c->eta * grad;
    s->ax = c->mu == 1 ? *param : s->ax + c->mu * (*param - s->ax);
}
