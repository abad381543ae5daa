/* Values on their way into and out of a cache of E4M3 codes. */
#pragma once

#include "backend/cpu/kernels.h"

/* The codes are those of x / scale, and lie `step` apart. */
void fp8_store(const float *x, float scale, int count, uint8_t *codes, int step);

/* Gives what kernels->store would for the codes' values. */
void fp8_widen(const Kernels *kernels, const uint8_t *codes, int count, void *out);
