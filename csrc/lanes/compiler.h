/* What differs between compiling this C for a CPU and compiling it under nvcc. */
#pragma once

#include <assert.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define FO_INLINE static __device__ __forceinline__
#define FO_COLD static __device__ __noinline__ __attribute__((unused))
#define FO_UNROLL _Pragma("unroll")
#define FO_NO_UNROLL _Pragma("unroll 1")
#define FO_OVERLAP_LOADS _Pragma("unroll 16")
#define FO_ASSUME_GLOBAL(address) __builtin_assume(__isGlobal(address))
#else
#define FO_INLINE static inline __attribute__((always_inline))
#define FO_COLD static __attribute__((noinline, cold, unused))
#define FO_UNROLL _Pragma("GCC unroll 16")
#define FO_NO_UNROLL
#define FO_OVERLAP_LOADS
#define FO_ASSUME_GLOBAL(address) (void)0
#endif

/* For a constant `count`. */
#define FO_EACH(i, count) \
    FO_UNROLL             \
    for (int i = 0; i < (count); i++)
#define FO_BIT(index) (1U << (index))
#define FO_JOIN_(a, b) a##_##b
#define FO_JOIN(a, b) FO_JOIN_(a, b)
