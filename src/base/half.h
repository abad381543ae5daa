/* The two 16-bit float formats, as bits. Narrowing rounds to nearest even. */
#pragma once

#include <stdint.h>
#include <string.h>

static inline float bf16_to_float(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint16_t bf16_from_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if ((bits & 0x7FFFFFFF) > 0x7F800000) return 0x7FC0;
    return (uint16_t)((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

static inline float f16_to_float(uint16_t half) {
    /* Multiplying by 2^112 moves the exponent's bias and normalises subnormals in one step. */
    uint32_t bits = (uint32_t)(half & 0x7FFF) << 13;
    float value;
    memcpy(&value, &bits, sizeof value);
    value *= 0x1p112F;
    memcpy(&bits, &value, sizeof bits);
    if ((half & 0x7C00) == 0x7C00) bits |= 0x7F800000;
    bits |= (uint32_t)(half & 0x8000) << 16;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint16_t f16_from_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint16_t sign = (uint16_t)((bits >> 16) & 0x8000);
    bits &= 0x7FFFFFFF;
    if (bits >= 0x47800000) return sign | (bits > 0x7F800000 ? 0x7E00 : 0x7C00);
    if (bits >= 0x38800000) return sign | (uint16_t)((bits - 0x38000000 + 0xFFF + ((bits >> 13) & 1)) >> 13);
    /* Adding 0.5 leaves a subnormal's rounded mantissa in the low bits. */
    memcpy(&value, &bits, sizeof value);
    value += 0.5F;
    memcpy(&bits, &value, sizeof bits);
    return sign | (uint16_t)(bits - 0x3F000000);
}
