/* Lanes without intrinsics, for any CPU that the compiler knows. */
#pragma once

#define FO_VECTOR_BYTES 16
#include "lanes/gnu.h"

FO_INLINE vec vec_sqrt(vec x) {
    FO_UNROLL
    for (int lane = 0; lane < FO_LANES; lane++)
        x[lane] = _Generic(x[0], float: sqrtf, double: sqrt)(x[lane]);
    return x;
}

#if !FO_DOUBLE
FO_INLINE vec vec_from_bf16(vec_halves x) {
    return (vec)(__builtin_convertvector(x, vec_bits) << 16);
}
FO_INLINE vec_halves vec_upper_halves(vec_bits x) {
    return __builtin_convertvector(x >> 16, vec_halves);
}
#include "lanes/soft_f16.h"
#endif
