/* Sums over a tensor: in lanes for a short run of elements, then in double. */
#pragma once

#include "fused_optim/job.h"
#include "lanes/lanes.h"

/* fo_sums, for each lane. */
typedef struct {
    vec first, second, huge, largest;
} vec_sums;

#define FO_HUGE ((real)(FO_DOUBLE ? 0x1p400 : 0x1p40))
#define FO_HUGE_SCALE_F32 0x1p-80
#define FO_HUGE_SCALE_F64 0x1p-600

/* Adds x² to `first` without overflow (Blue, 1978). sums_norm gives the root of the total. */
FO_INLINE void add_square(vec_sums *sums, vec x) {
    const vec_mask is_huge = vec_abs(x) > FO_HUGE;
    const vec ordinary = vec_select(is_huge, vec_splat(0), x);
    const vec scaled = vec_select(is_huge, x, vec_splat(0)) *
                       (real)(FO_DOUBLE ? FO_HUGE_SCALE_F64 : FO_HUGE_SCALE_F32);
    sums->first += ordinary * ordinary;
    sums->huge += scaled * scaled;
}

FO_INLINE double sums_norm(const fo_sums *sums) {
    if (sums->huge == 0) return sqrt(sums->first);
    return sqrt(sums->huge + sums->first * FO_HUGE_SCALE_F64 * FO_HUGE_SCALE_F64) /
           FO_HUGE_SCALE_F64;
}

FO_INLINE fo_sums sums_zero(void) {
    const fo_sums zero = {0, 0, 0, 0};
    return zero;
}

FO_INLINE vec_sums vec_sums_zero(void) {
    const vec_sums zero = {vec_splat(0), vec_splat(0), vec_splat(0), vec_splat(0)};
    return zero;
}

FO_INLINE void sums_add(fo_sums *total, fo_sums part) {
    total->first += part.first;
    total->second += part.second;
    total->huge += part.huge;
    if (part.largest > total->largest || isnan(part.largest)) total->largest = part.largest;
}

FO_INLINE vec_sums vec_sums_select(vec_mask mask, vec_sums yes, vec_sums no) {
    const vec_sums chosen = {
        vec_select(mask, yes.first, no.first), vec_select(mask, yes.second, no.second),
        vec_select(mask, yes.huge, no.huge), vec_select(mask, yes.largest, no.largest)};
    return chosen;
}

FO_INLINE fo_sums vec_sums_total(vec_sums lanes) {
    /* A butterfly: after the last round every lane holds the total. */
    FO_UNROLL
    for (int distance = FO_LANES / 2; distance > 0; distance /= 2) {
        lanes.first += vec_swap(lanes.first, distance);
        lanes.second += vec_swap(lanes.second, distance);
        lanes.huge += vec_swap(lanes.huge, distance);
        lanes.largest = vec_max(lanes.largest, vec_swap(lanes.largest, distance));
    }
    fo_sums total = {vec_first(lanes.first), vec_first(lanes.second), vec_first(lanes.huge),
                     vec_first(lanes.largest)};
    if (!FO_DOUBLE) { /* any fp32 square fits a double */
        total.first += total.huge * (1 / (FO_HUGE_SCALE_F32 * FO_HUGE_SCALE_F32));
        total.huge = 0;
    }
    return total;
}
