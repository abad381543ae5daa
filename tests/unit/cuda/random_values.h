/* Seeded inputs for the kernels' tests. */
#pragma once

#include "base/memory.h"
#include "base/mix.h"

/* From -1 to 1. */
static inline float uniform(uint64_t key) { return (float)(mix64(key) >> 40) / (1 << 23) - 1; }

static inline float *random_floats(uint64_t seed, int count, float middle, float spread) {
    float *values = xcalloc(count, sizeof *values);
    for (int i = 0; i < count; i++) values[i] = middle + spread * uniform(seed << 32 | i);
    return values;
}
