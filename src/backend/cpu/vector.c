#include "backend/cpu/vector.h"

#include <math.h>

#include "base/error.h"

/* Several partial sums, because a compiler may not reorder a single one to vectorize it. */
enum { LANES = 16 };

/* The mean of x - center, or of its square. */
static inline float moment(const float *x, int count, float center, bool squared) {
    float sums[LANES] = {0}, sum = 0;
    int i = 0;
    for (; i + LANES <= count; i += LANES)
        for (int lane = 0; lane < LANES; lane++)
            sums[lane] += (x[i + lane] - center) * (squared ? x[i + lane] - center : 1);
    for (; i < count; i++) sum += (x[i] - center) * (squared ? x[i] - center : 1);
    for (int lane = 0; lane < LANES; lane++) sum += sums[lane];
    return sum / (float)count;
}

float sum_of_squares(const float *x, int count) { return moment(x, count, 0, true) * (float)count; }

void norm_apply(const Norm *norm, const float *x, int count, float *out) {
    if (norm->kind == NORM_NONE) return;
    float mean = norm->kind == NORM_LAYER ? moment(x, count, 0, false) : 0;
    float scale = 1 / sqrtf(moment(x, count, mean, true) + norm->eps);
    const float *weight = norm->weight;
    for (int i = 0; i < count; i++) out[i] = (x[i] - mean) * scale * weight[i];
}

void rope_turns(const Rope *rope, int position, Turns *turns) {
    CHECK(rope->dims <= MAX_HEAD_DIM);
    for (int j = 0; j < rope->dims / 2; j++) {
        float angle = (float)position * rope->frequencies[j];
        turns->cos[j] = cosf(angle) * rope->scale;
        turns->sin[j] = sinf(angle) * rope->scale;
    }
}

static inline void turn(float *a, float *b, float cos, float sin) {
    float first = *a, second = *b;
    *a = first * cos - second * sin;
    *b = second * cos + first * sin;
}

void rope_apply(const Rope *rope, const Turns *turns, float *x) {
    int pairs = rope->dims / 2;
    if (rope->interleaved)
        for (int j = 0; j < pairs; j++) turn(&x[2 * j], &x[2 * j + 1], turns->cos[j], turns->sin[j]);
    else
        for (int j = 0; j < pairs; j++) turn(&x[j], &x[j + pairs], turns->cos[j], turns->sin[j]);
}
