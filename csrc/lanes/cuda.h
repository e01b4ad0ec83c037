/* One lane: a CUDA thread. Also plain C, for host code and for running a thread's work in tests. */
#pragma once

enum { FO_LANES = 1 };

typedef real vec;
typedef bool vec_mask;

FO_INLINE vec vec_splat(real x) { return x; }
FO_INLINE vec vec_select(vec_mask mask, vec yes, vec no) { return mask ? yes : no; }
FO_INLINE vec_mask vec_is_plus_zero(vec x) { return x == 0 && !signbit(x); }
FO_INLINE real vec_first(vec x) { return x; }
FO_INLINE vec vec_swap(vec x, int distance) { return x; }
FO_INLINE vec vec_iota(void) { return 0; }

#if FO_DOUBLE
FO_INLINE vec vec_sqrt(vec x) { return sqrt(x); }
FO_INLINE vec vec_abs(vec x) { return fabs(x); }
#else
typedef uint32_t vec_bits;
typedef uint16_t vec_halves;

FO_INLINE vec vec_sqrt(vec x) { return sqrtf(x); }
FO_INLINE vec vec_abs(vec x) { return fabsf(x); }
FO_INLINE vec_bits vec_bits_if(vec_mask mask, vec_bits bits) { return mask ? bits : 0; }
FO_INLINE vec_bits vec_count_from(uint32_t first) { return first; }
FO_INLINE vec_halves vec_upper_halves(vec_bits x) { return (vec_halves)(x >> 16); }

FO_INLINE vec_bits vec_to_bits(vec x) {
    vec_bits bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

FO_INLINE vec vec_from_bits(vec_bits bits) {
    vec x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

FO_INLINE vec vec_from_bf16(vec_halves x) { return vec_from_bits((vec_bits)x << 16); }

#ifdef __CUDACC__
#include <cuda_fp16.h>
FO_INLINE vec vec_from_f16(vec_halves x) { return __half2float(__ushort_as_half(x)); }
FO_INLINE vec_halves vec_to_f16(vec x) { return __half_as_ushort(__float2half_rn(x)); }
#else
#include "lanes/soft_f16.h"
#endif
#endif
