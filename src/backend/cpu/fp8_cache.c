#include "backend/cpu/fp8_cache.h"

#include <pthread.h>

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
