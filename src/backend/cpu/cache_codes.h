/* Values on their way into and out of an 8-bit cache (backend/cache_type.h). */
#pragma once

#include "backend/cpu/kernels.h"

/* The codes are those of x / scale, and lie `step` apart. */
void fp8_store(const float *x, float scale, int count, uint8_t *codes, int step);

/* Gives what kernels->store would for the codes' values. */
void fp8_widen(const Kernels *kernels, const uint8_t *codes, int count, void *out);

/* Returns the scale, as BF16. The codes lie `step` apart. */
uint16_t int8_store(const float *x, int count, uint8_t *codes, int step);

/* The same as fp8_widen. Code i has the scale scales[i * scale_step]. */
void int8_widen(const Kernels *kernels, const uint8_t *codes, int count, const uint16_t *scales,
                int scale_step, void *out);

/* The orthonormal Hadamard transform of each block of HADAMARD_BLOCK(count) values, in place. */
void hadamard_transform(float *x, int count);
