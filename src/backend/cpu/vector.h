/* Norms and rotary embeddings of single vectors. */
#pragma once

#include <math.h>

#include "model/program.h"

static inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

float sum_of_squares(const float *x, int count);

/* `out` may be `x`. NORM_NONE leaves `out` alone. */
void norm_apply(const Norm *norm, const float *x, int count, float *out);

/* The turns of one position, worked out once for all heads. */
typedef struct {
    float cos[MAX_HEAD_DIM / 2], sin[MAX_HEAD_DIM / 2];
} Turns;

void rope_turns(const Rope *rope, int position, Turns *turns);
void rope_apply(const Rope *rope, const Turns *turns, float *x);
