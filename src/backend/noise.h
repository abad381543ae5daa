/* Sampling noise, shared by every back end. It depends only on (seed, position, token), so a seeded reply
 * does not depend on the batch, on preemption or on the device. */
#pragma once

#include <math.h>

#include "base/mix.h"

/* `position` is where the sampled token will stand. */
PORTABLE uint64_t noise_key(uint64_t seed, int position) { return mix64(mix64(seed) + (uint64_t)position); }

PORTABLE uint64_t noise_bits(uint64_t key, int token) { return mix64(key + (uint64_t)token); }

/* Standard Gumbel: the largest logit + noise is a sample of the softmax. Winners have u near 0, where a float
 * is finest, so that even very unlikely tokens keep their probability. */
PORTABLE float gumbel_noise(uint64_t key, int token) {
    float u = ((float)(noise_bits(key, token) >> 24) + 0.5F) * 0x1p-40F;
    return -logf(-log1pf(-fminf(u, 0x1.fffffep-1F)));
}
