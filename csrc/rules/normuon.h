/* Not an optimizer by itself: what NorMuon (Li et al., 2025) does to Muon's direction. The
 * parameter becomes the gradient with each row divided by the root of its second moment, at the
 * norm that it had, times lr. */
#pragma once

#include "rules/rule.h"

FO_OPTIONS(normuon, beta);
FO_STATES(normuon, second_moment);
FO_RULE(normuon, FO_ROW_STATE, FO_ABOUT(normuon, second_moment).least_precision = FO_32_BITS);

typedef struct {
    fo_decay decay;
    real scale;
    bool by_row;
} normuon_coefficients;

#define NORMUON_EPS 1e-10

FO_INLINE void normuon_prepare(normuon_coefficients *c, const normuon_options *o, fo_progress *at) {
    c->decay = decay_by(o->beta);
    c->by_row = at->form == FO_MATRICES;
}

FO_INLINE vec normuon_advance_line(const normuon_coefficients *c, fo_line *line) {
    line->state = decayed(c->decay, line->state, line->mean_square);
    return line->state;
}

FO_INLINE vec normuon_direction(const normuon_coefficients *c, vec grad, normuon_state *s) {
    if (!c->by_row) s->second_moment = decayed_square(c->decay, s->second_moment, grad);
    return grad / (vec_sqrt(s->second_moment) + (real)NORMUON_EPS);
}

FO_INLINE void normuon_measure(const normuon_coefficients *c, vec param, vec grad, normuon_state *s,
                               vec_sums *sums) {
    const vec direction = normuon_direction(c, grad, s);
    sums->first += grad * grad;
    sums->second += direction * direction;
}

FO_INLINE void normuon_conclude(normuon_coefficients *c, const normuon_options *o, fo_progress *at,
                                const fo_sums *sums, double size) {
    c->scale = at->lr * sqrt(sums->first) / (sqrt(sums->second) + NORMUON_EPS);
}

FO_INLINE void normuon_update(const normuon_coefficients *c, vec *param, vec grad,
                              normuon_state *s) {
    *param = c->scale * normuon_direction(c, grad, s);
}
