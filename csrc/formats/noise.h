/* The noise of stochastic rounding. It depends on the step count and the element's index alone. */
#pragma once

#include "lanes/lanes.h"

FO_INLINE uint32_t rounding_seed(double step) {
    uint64_t bits = (uint64_t)(int64_t)step * 0x9E3779B97F4A7C15U;
    bits = (bits ^ bits >> 32) * 0xD1342543DE82EF95U;
    bits = (bits ^ bits >> 29) * 0xD1342543DE82EF95U;
    return (uint32_t)(bits >> 32);
}

#if !FO_DOUBLE
/* Noise is an element's phase plus a seed. The seed is a fresh hash at each step, which alone makes
 * every element's noise uniform and independent over time. Across elements it only has to spread
 * evenly, and multiples of the golden ratio do that for the price of an addition. */
#define FO_PHASE_STEP 0x9E3779B9U

FO_INLINE vec_bits noise_phase(int64_t index) {
    return vec_count_from((uint32_t)index) * FO_PHASE_STEP;
}
#endif
