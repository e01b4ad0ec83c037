/* words.h for a CUDA thread: two lanes in one register, which halves the integer work. */
#pragma once

typedef uint32_t words;

FO_INLINE words words_of(uint32_t x) { return (x & 0xFFFFU) * 0x10001U; }
FO_INLINE words words_iota(void) { return 0x10000U; }
FO_INLINE words words_shift_right(words x, int bits) {
    return x >> bits & words_of(0xFFFFU >> bits);
}

/* words_widen takes one half of four bytes; words_narrow makes four bytes. */
#ifdef __CUDACC__
FO_INLINE words words_add(words a, words b) { return __vadd2(a, b); }
FO_INLINE words words_min(words a, words b) { return __vminu2(a, b); }
FO_INLINE words words_max(words a, words b) { return __vmaxu2(a, b); }
FO_INLINE words words_widen(uint32_t bytes, int half) {
    return __byte_perm(bytes, 0, half ? 0x4342 : 0x4140);
}
FO_INLINE uint32_t words_narrow(words low, words high) { return __byte_perm(low, high, 0x6420); }
#else
FO_INLINE words words_add(words a, words b) {
    return ((a + b) & 0xFFFFU) | ((a >> 16) + (b >> 16)) << 16;
}
FO_INLINE words words_min(words a, words b) {
    return (((uint16_t)a < (uint16_t)b ? a : b) & 0xFFFFU) | ((a < b ? a : b) & 0xFFFF0000U);
}
FO_INLINE words words_max(words a, words b) { return a ^ b ^ words_min(a, b); }
FO_INLINE words words_widen(uint32_t bytes, int half) {
    return (bytes >> 16 * half & 0xFFU) | (bytes >> 16 * half & 0xFF00U) << 8;
}
FO_INLINE uint32_t words_narrow(words low, words high) {
    return ((low | low >> 8) & 0xFFFFU) | (high | high >> 8) << 16;
}
#endif

FO_INLINE words words_unless_zero(words test, words x) {
    return x & words_min(test, words_of(1)) * 0xFFFFU;
}
