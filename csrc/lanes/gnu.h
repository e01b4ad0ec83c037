/* The part of the vocabulary that GNU vectors of FO_VECTOR_BYTES give on any CPU. */
#pragma once

enum { FO_LANES = FO_VECTOR_BYTES / sizeof(real) };

typedef real vec __attribute__((vector_size(FO_VECTOR_BYTES)));
typedef __typeof__((vec){0} < (vec){0}) vec_mask;

FO_INLINE vec vec_splat(real x) { return x - (vec){0}; }

FO_INLINE vec vec_select(vec_mask mask, vec yes, vec no) {
    return (vec)((mask & (vec_mask)yes) | (~mask & (vec_mask)no));
}

FO_INLINE vec_mask vec_is_plus_zero(vec x) { return (vec_mask)x == 0; }
FO_INLINE vec vec_abs(vec x) { return (vec)((vec_mask)x & ~(vec_mask)vec_splat((real)-0.0)); }

FO_INLINE real vec_first(vec x) { return x[0]; }

/* Exchanges each lane with the one `distance` away, a power of two. */
FO_INLINE vec vec_swap(vec x, int distance) {
    vec swapped = x;
    FO_UNROLL
    for (int lane = 0; lane < FO_LANES; lane++) swapped[lane] = x[lane ^ distance];
    return swapped;
}

FO_INLINE bool vec_all(vec_mask mask) {
#if defined(FO_ISA_AVX512)
    return _mm512_movepi32_mask((__m512i)mask) == 0xFFFF;
#elif defined(FO_ISA_AVX2)
    return _mm256_movemask_ps((__m256)mask) == 0xFF;
#else
    uint64_t halves[2];
    memcpy(halves, &mask, sizeof halves);
    return (halves[0] & halves[1]) == UINT64_MAX;
#endif
}

/* 0, 1, 2, ... */
FO_INLINE vec vec_iota(void) {
    vec index = {0};
    FO_UNROLL
    for (int lane = 0; lane < FO_LANES; lane++) index[lane] = (real)lane;
    return index;
}

#if !FO_DOUBLE
typedef uint32_t vec_bits __attribute__((vector_size(FO_VECTOR_BYTES)));
typedef uint16_t vec_halves __attribute__((vector_size(FO_VECTOR_BYTES / 2)));

FO_INLINE vec_bits vec_bits_if(vec_mask mask, vec_bits bits) { return (vec_bits)mask & bits; }
FO_INLINE vec_bits vec_to_bits(vec x) { return (vec_bits)x; }
FO_INLINE vec vec_from_bits(vec_bits bits) { return (vec)bits; }

/* first, first + 1, ... */
FO_INLINE vec_bits vec_count_from(uint32_t first) {
    return first + __builtin_convertvector(vec_iota(), vec_bits);
}
#endif
