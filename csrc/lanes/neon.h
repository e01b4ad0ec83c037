/* NEON lanes, for aarch64. */
#pragma once

#include <arm_neon.h>

#define FO_VECTOR_BYTES 16
#include "lanes/gnu.h"

#if FO_DOUBLE
FO_INLINE vec vec_sqrt(vec x) { return (vec)vsqrtq_f64((float64x2_t)x); }
#else
FO_INLINE vec vec_sqrt(vec x) { return (vec)vsqrtq_f32((float32x4_t)x); }
FO_INLINE vec vec_from_bf16(vec_halves x) { return (vec)vshll_n_u16((uint16x4_t)x, 16); }
FO_INLINE vec_halves vec_upper_halves(vec_bits x) {
    return (vec_halves)vshrn_n_u32((uint32x4_t)x, 16);
}
FO_INLINE vec vec_from_f16(vec_halves x) { return (vec)vcvt_f32_f16((float16x4_t)x); }
FO_INLINE vec_halves vec_to_f16(vec x) { return (vec_halves)vcvt_f16_f32((float32x4_t)x); }
#endif
