/* The `vec` vocabulary that rules are written in: FO_LANES values of type `real`, with C's
 * arithmetic and comparison operators. Each instruction set supplies
 *
 *     vec_sqrt                        correctly rounded
 *     vec_from_bf16, vec_upper_halves between 16 bits and the top of each lane   (fp32 only)
 *     vec_from_f16, vec_to_f16        rounding to nearest even                   (fp32 only)
 *
 * Nothing is approximated or contracted, so all of them give the same bits. */
#pragma once

#include "lanes/compiler.h"
#include "lanes/layout.h"

#if FO_DOUBLE
typedef double real;
#else
typedef float real;
#endif

#if defined(FO_ISA_AVX512)
#include "lanes/avx512.h"
#elif defined(FO_ISA_AVX2)
#include "lanes/avx2.h"
#elif defined(FO_ISA_NEON)
#include "lanes/neon.h"
#elif defined(FO_ISA_PORTABLE)
#include "lanes/portable.h"
#else
#include "lanes/cuda.h"
#endif

FO_INLINE vec vec_of_lanes(const real *lanes) {
    vec x;
    memcpy(&x, lanes, sizeof x);
    return x;
}

/* As in torch, a NaN on either side gives NaN. */
FO_INLINE vec vec_max(vec a, vec b) { return vec_select(a > b, a, vec_select(a != a, a, b)); }
FO_INLINE vec vec_min(vec a, vec b) { return vec_select(a < b, a, vec_select(a != a, a, b)); }

/* A NaN stays NaN. */
FO_INLINE vec vec_at_least(vec x, real low) { return vec_select(x < low, vec_splat(low), x); }
FO_INLINE vec vec_at_most(vec x, real high) { return vec_select(x > high, vec_splat(high), x); }
FO_INLINE vec vec_clamp(vec x, real low, real high) {
    return vec_at_most(vec_at_least(x, low), high);
}

/* -1, 0 or 1; as in torch, 0 for a NaN. */
FO_INLINE vec vec_sign(vec x) {
    return vec_select(x > 0, vec_splat(1), vec_select(x < 0, vec_splat(-1), vec_splat(0)));
}

/* Lane by lane through the maths library: slow, and the one operation whose last bit may differ
 * between machines. */
FO_COLD vec vec_pow(vec base, real exponent) {
    real lanes[FO_LANES];
    memcpy(lanes, &base, sizeof lanes);
    for (int lane = 0; lane < FO_LANES; lane++)
        lanes[lane] = FO_DOUBLE ? (real)pow(lanes[lane], exponent)
                                : powf((float)lanes[lane], (float)exponent);
    memcpy(&base, lanes, sizeof lanes);
    return base;
}
