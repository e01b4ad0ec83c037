/* The int8 format of state: fp32 cut to three bits of fraction, with the exponent counted down from
 * the scale, which is the largest finite one in a block of eight. A divisor has no sign, and so
 * twice the binades. docs/storage.md gives the bytes.
 *
 * Codes go to and from `words` that hold the upper halves of fp32 numbers. A level is the exponent
 * and the three bits. */
#pragma once

#include "formats/table.h"
#include "lanes/words.h"

/* A code's magnitude is its level, less 8 * scale, plus an offset. */
enum { SIGNED_OFFSET = 120, DIVISOR_OFFSET = 246, INFINITE_LEVEL = 0x7F8 };
/* What is not finite has a code of its own, and no part in the scale. */
enum { SIGNED_NAN = 0x80, DIVISOR_INFINITY = 254 /* and then NaN */ };

/* A signed value below its block's smallest code takes that code with a probability in proportion
 * to its size, and else is zero. So a small momentum still builds up, and can change its sign. This
 * draws how many levels below 8 * scale the line lies in one step. */
FO_INLINE uint16_t underflow_depth(uint32_t step_seed) {
    const float line = ((float)(step_seed * 0x85EBCA6BU >> 16) + 0.5F) * (1.125F * 0x1p-16F);
    uint32_t bits;
    memcpy(&bits, &line, sizeof bits);
    return (uint16_t)(SIGNED_OFFSET + 127 * 8 - (bits >> 20));
}

#if !FO_DOUBLE
FO_INLINE words decode_int8(bool is_divisor, words code, words scale) {
    const words magnitude = is_divisor ? code : code & words_of(0x7F);
    const words nonzero = words_above(magnitude, words_of(0));
    const words offset = words_of(0x10000 - (is_divisor ? DIVISOR_OFFSET : SIGNED_OFFSET));
    const words level = words_add(magnitude + (scale << 3), offset) & nonzero;
    if (!is_divisor)
        return level << 4 | (words_above(code, words_of(0x7F)) & (~nonzero | words_of(0x8000)));
    const words special = words_above(code, words_of(DIVISOR_INFINITY - 1)) &
                          (code + words_of(INFINITE_LEVEL - DIVISOR_INFINITY));
    return words_max(level, special) << 4;
}

/* The one rounding: all below the level is then dropped. A NaN takes no noise, as for bf16. */
FO_INLINE vec_bits round_for_int8(vec x, uint32_t step_seed, vec_bits phase) {
    return vec_to_bits(x) + vec_bits_if(x == x, (phase + step_seed * 0x3C6EF373U) >> 12);
}

FO_INLINE words level_of(words rounded) { return words_shift_right(rounded & words_of(0x7FFF), 4); }

FO_INLINE words is_special(words level) { return words_above(level, words_of(INFINITE_LEVEL - 1)); }

/* The largest of these in a block, rounded down to a multiple of 8, is 8 * scale. */
FO_INLINE words finite_level(words rounded) {
    return level_of(rounded) & ~is_special(level_of(rounded));
}

/* `top` is 8 * scale. A divisor never becomes zero, or the update would blow up. */
FO_INLINE words encode_int8(bool is_divisor, words rounded, words top, uint16_t depth) {
    const words level = level_of(rounded), one = words_of(1);
    const words offset = words_of((is_divisor ? DIVISOR_OFFSET : SIGNED_OFFSET) - 1);
    const words magnitude = words_excess(level + offset, top) + one;
    if (is_divisor) {
        const words most = words_max(level, words_of(INFINITE_LEVEL)) -
                           words_of(INFINITE_LEVEL - DIVISOR_INFINITY);
        return words_min(words_min(magnitude, most),
                         words_above(level, words_of(0)) & words_of(0xFF));
    }
    const words kept = words_above(finite_level(rounded), words_excess(top, words_of(depth)));
    const words sign = words_shift_right(rounded, 8) & words_of(0x80);
    return ((magnitude | sign) & kept) | (is_special(level) & words_of(SIGNED_NAN));
}
#endif
