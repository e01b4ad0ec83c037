/* 16-bit integer lanes, for the int8 format. `words` holds two vecs: each 32 bits have a lane of
 * the first below the same lane of the second. C's operators serve where no lane overflows or
 * shifts right, and the functions everywhere else. Operands of comparisons are below 2^15. */
#pragma once

#include "lanes/lanes.h"

#if !FO_DOUBLE
#ifndef FO_VECTOR_BYTES
#include "lanes/word_pairs.h"
#else
#include "lanes/word_vectors.h"
#endif

/* The vec, 0 or 1, whose upper halves are these words. */
FO_INLINE vec words_to_vec(words x, int which) {
    return vec_from_bits(which ? (vec_bits)x & 0xFFFF0000U : (vec_bits)x << 16);
}
#endif
