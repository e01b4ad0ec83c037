/* words.h for a CUDA thread: two lanes in one register, which halves the integer work. */
#pragma once

typedef uint32_t words;

FO_INLINE words words_of(uint32_t x) { return (x & 0xFFFFU) * 0x10001U; }
FO_INLINE words words_shift_right(words x, int bits) {
    return x >> bits & words_of(0xFFFFU >> bits);
}

/* Four of the eight bytes, each named by a hex digit. With 8 added, the digit gives the byte's top
 * bit eight times. */
#ifdef __CUDACC__
FO_INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t digits) {
    uint32_t picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(digits));
    return picked;
}
FO_INLINE words words_add(words a, words b) { return __vadd2(a, b); }
FO_INLINE words words_min(words a, words b) { return __vminu2(a, b); }
FO_INLINE words words_max(words a, words b) { return __vmaxu2(a, b); }
#else
static uint32_t __attribute__((unused)) pick_bytes(uint32_t low, uint32_t high, uint32_t digits) {
    uint32_t picked = 0;
    for (int i = 0; i < 4; i++, digits >>= 4) {
        const uint32_t byte = (digits & 4 ? high : low) >> digits % 4 * 8 & 0xFFU;
        picked |= (digits & 8 ? (byte >> 7) * 0xFFU : byte) << 8 * i;
    }
    return picked;
}
FO_INLINE words words_add(words a, words b) {
    return ((a + b) & 0xFFFFU) | ((a >> 16) + (b >> 16)) << 16;
}
FO_INLINE words words_min(words a, words b) {
    return (((uint16_t)a < (uint16_t)b ? a : b) & 0xFFFFU) | ((a < b ? a : b) & 0xFFFF0000U);
}
FO_INLINE words words_max(words a, words b) { return a ^ b ^ words_min(a, b); }
#endif

FO_INLINE words words_excess(words a, words b) { return words_max(a, b) - b; }
FO_INLINE words words_above(words a, words b) {
    return pick_bytes(a + words_of(0x7FFF) - b, 0, 0xBB99);
}
FO_INLINE words words_pair(vec_bits first, vec_bits second) {
    return pick_bytes(first, second, 0x7632);
}

/* words_widen takes one half of four bytes; words_narrow makes four bytes. */
FO_INLINE words words_widen(uint32_t bytes, int half) {
    return pick_bytes(bytes, 0, half ? 0x4342 : 0x4140);
}
FO_INLINE uint32_t words_narrow(words low, words high) { return pick_bytes(low, high, 0x6420); }
