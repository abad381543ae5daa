/* The values of the 8-bit and 4-bit float codes. */
#pragma once

#include <math.h>

#include "base/half.h"

/* E4M3 is F16 with a shorter mantissa and a bias that is lower by 8. */
static inline float fp8_to_float(uint8_t code) {
    if ((code & 0x7F) == 0x7F) return NAN;
    return 256 * f16_to_float((uint16_t)((code & 0x80) << 8 | (code & 0x7F) << 7));
}

/* The nearest, and the even one of two; beyond 448, that. */
static inline uint8_t fp8_from_float(float value) {
    if (isnan(value)) return 0x7F;
    float magnitude = fminf(fabsf(value), 448);
    int exponent = ilogbf(fmaxf(magnitude, 0x1p-6F));
    return (signbit(value) ? 0x80 : 0) | (8 * (exponent + 6) + lrintf(ldexpf(magnitude, 3 - exponent)));
}

static inline float fp4_to_float(uint8_t code) {
    static const float magnitudes[8] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    return code & 8 ? -magnitudes[code & 7] : magnitudes[code & 7];
}
