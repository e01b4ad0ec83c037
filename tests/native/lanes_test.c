/* Checks one instruction set's vocabulary and 16-bit formats against plain arithmetic in double. */
#include <stdio.h>
#include <stdlib.h>

#include "formats/formats.h"

#define CHECK(condition, detail)                                                       \
    do {                                                                               \
        if (!(condition)) {                                                            \
            printf("line %d, at %#x: %s\n", __LINE__, (unsigned)(detail), #condition); \
            exit(1);                                                                   \
        }                                                                              \
    } while (0)

static int lane; /* the one under test; the others hold something else */

static vec put(real x) {
    real values[FO_LANES];
    for (int i = 0; i < FO_LANES; i++) values[i] = i == lane ? x : 7;
    vec result;
    memcpy(&result, values, sizeof result);
    return result;
}

static real get(vec x) {
    real values[FO_LANES];
    memcpy(values, &x, sizeof values);
    return values[lane];
}

static bool same(double a, double b) {
    return isnan(a) ? isnan(b) : a == b && !signbit(a) == !signbit(b);
}

static void check_arithmetic(void) {
    const real values[] = {0, 1, -1, 2, (real)1e-40, (real)-3e38, INFINITY, -INFINITY, NAN};
    for (size_t i = 0; i < sizeof values / sizeof *values; i++) {
        const real a = values[i];
        CHECK(same(get(vec_sqrt(put(a))), (real)sqrt(a)), i);
        CHECK(same(get(vec_abs(put(a))), fabs(a)), i);
        CHECK(get(vec_select(vec_is_plus_zero(put(a)), put(1), put(0))) == (a == 0 && !signbit(a)),
              i);
        CHECK(same(get(vec_sign(put(a))), (a > 0) - (a < 0)), i);
        CHECK(same(get(vec_clamp(put(a), -1, 1)), isnan(a) ? a : fmax(-1, fmin(a, 1))), i);
        for (size_t j = 0; j < sizeof values / sizeof *values; j++) {
            const real b = values[j];
            CHECK(same(get(vec_max(put(a), put(b))), isnan(a) || isnan(b) ? NAN : fmax(a, b)), j);
            CHECK(same(get(vec_min(put(a), put(b))), isnan(a) || isnan(b) ? NAN : fmin(a, b)), j);
        }
    }
}

#if !FO_DOUBLE
static double meaning(int format, unsigned bits) {
    const int digits = format == FO_BF16 ? 7 : 10, top = format == FO_BF16 ? 255 : 31;
    const int exponent = (int)(bits & 0x7FFFU) >> digits,
              fraction = (int)bits & ((1 << digits) - 1);
    double value = ldexp(exponent ? fraction + (1 << digits) : fraction,
                         (exponent ? exponent : 1) - top / 2 - digits);
    if (exponent == top) value = fraction ? NAN : INFINITY;
    return bits & 0x8000U ? -value : value;
}

static double decoded(int format, unsigned bits) {
    uint16_t values[FO_LANES] = {0};
    values[lane] = (uint16_t)bits;
    vec_halves halves;
    memcpy(&halves, values, sizeof halves);
    return get(decode_half(format, halves));
}

static double nearest(int format, double x) { return get(round_to_format(format, put((float)x))); }

static double with_noise(int format, double x, uint32_t noise) {
    return get(decode_half(
        format, encode_stochastic(format, put((float)x), vec_count_from(0) * 0U + noise)));
}

static void check_format(int format) {
    for (unsigned bits = 0; bits <= UINT16_MAX; bits++) {
        lane = (int)(bits % FO_LANES);
        const double low = meaning(format, bits), high = meaning(format, bits + 1);
        CHECK(same(decoded(format, bits), low), bits);
        CHECK(same(nearest(format, low), low), bits);
        CHECK(same(with_noise(format, low, UINT32_MAX), low), bits);
        if (!isfinite(low) || !isfinite(high)) continue;
        const double quarter = (high - low) / 4;
        CHECK(same(nearest(format, low + quarter), low), bits);
        CHECK(same(nearest(format, low + 2 * quarter), bits % 2 ? high : low), bits);
        CHECK(same(nearest(format, low + 3 * quarter), high), bits);
        CHECK(same(with_noise(format, low + quarter, 0xBFFFFFFFU), low), bits);
        CHECK(same(with_noise(format, low + quarter, 0xC0000000U), high), bits);
    }
    const vec widest_nan =
        vec_from_bits(vec_count_from(0) * 0U + 0x7FFFFFFFU); /* as a GPU makes it */
    CHECK(isnan(get(round_to_format(format, widest_nan))), format);
    CHECK(isnan(with_noise(format, get(widest_nan), UINT32_MAX)), format);
    CHECK(nearest(format, 0x1.FFFFFEp127) == INFINITY, format);
}
#endif

int main(void) {
    for (lane = 0; lane < FO_LANES; lane++) check_arithmetic();
#if !FO_DOUBLE
    check_format(FO_BF16);
    check_format(FO_F16);
#endif
    puts("ok");
    return 0;
}
