#include "backend/cpu/cache_codes.h"

#include <math.h>
#include <pthread.h>

#include "backend/cache_type.h"
#include "base/half.h"
#include "base/memory.h"
#include "checkpoint/minifloat.h"

enum { BATCH = 256 };

static float values[256];
static pthread_once_t values_once = PTHREAD_ONCE_INIT;

static void fill_values(void) {
    for (size_t code = 0; code < COUNT_OF(values); code++) values[code] = fp8_to_float((uint8_t)code);
}

void fp8_store(const float *x, float scale, int count, uint8_t *codes, int step) {
    for (int i = 0; i < count; i++) codes[(size_t)i * step] = fp8_from_float(x[i] / scale);
}

void fp8_widen(const Kernels *kernels, const uint8_t *codes, int count, void *out) {
    pthread_once(&values_once, fill_values);
    for (int first = 0; first < count; first += BATCH) {
        float batch[BATCH];
        int length = MIN(BATCH, count - first);
        for (int i = 0; i < length; i++) batch[i] = values[codes[first + i]];
        kernels->store(batch, length, (uint8_t *)out + first * kernels->value_bytes);
    }
}

/* Rounding the scale cannot lift a quotient to 127.5, so only what is not finite needs the clamp. */
uint16_t int8_store(const float *x, int count, uint8_t *codes, int step) {
    float peak = INT8_CACHE_LEAST_PEAK;
    for (int i = 0; i < count; i++) peak = fmaxf(peak, fabsf(x[i]));
    uint16_t scale = bf16_from_float(peak / INT8_MAX);
    for (int i = 0; i < count; i++)
        codes[(size_t)i * step] =
            (uint8_t)(INT8_CACHE_ZERO + lrintf(fminf(x[i] / bf16_to_float(scale), INT8_MAX)));
    return scale;
}

void int8_widen(const Kernels *kernels, const uint8_t *codes, int count, const uint16_t *scales,
                int scale_step, void *out) {
    for (int first = 0; first < count; first += BATCH) {
        float batch[BATCH];
        int length = MIN(BATCH, count - first);
        for (int i = 0; i < length; i++)
            batch[i] = (float)(codes[first + i] - INT8_CACHE_ZERO) *
                       bf16_to_float(scales[(size_t)(first + i) * scale_step]);
        kernels->store(batch, length, (uint8_t *)out + first * kernels->value_bytes);
    }
}

void hadamard_transform(float *x, int count) {
    int block = HADAMARD_BLOCK(count);
    for (int distance = 1; distance < block; distance *= 2) {
        for (int i = 0; i < count; i++) {
            if (i & distance) continue;
            float low = x[i], high = x[i + distance];
            x[i] = low + high;
            x[i + distance] = low - high;
        }
    }
    float factor = 1 / sqrtf((float)block);
    for (int i = 0; i < count; i++) x[i] *= factor;
}
