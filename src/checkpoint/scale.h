/* Rounding for those who make scales, which must fit the ScaleType that they declare. */
#pragma once

#include "base/half.h"
#include "checkpoint/matrix.h"

/* The nearest value that a scale of this type can hold. */
static inline float scale_round(ScaleType type, float value) {
    if (type == SCALE_BF16) return bf16_to_float(bf16_from_float(value));
    return type == SCALE_F16 ? f16_to_float(f16_from_float(value)) : value;
}
