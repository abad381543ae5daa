/* A token with a value, as one number, so that a maximum is an argmax. */
#pragma once

#include "backend/cuda/kernels/common/primitives.cuh"

/* Orders by value, and then by the lower token. */
DEVICE uint64_t candidate(float value, int token) {
    return ((uint64_t)ordered_bits(value) << 32) | (uint32_t)~token;
}
DEVICE int token_of(uint64_t candidate) { return ~(uint32_t)candidate; }
DEVICE uint64_t block_argmax(uint64_t own) { return block_reduce(own, Max(), (uint64_t)0); }
