#include "base/samples.h"

#include <math.h>

#include "base/memory.h"

void samples_add(Samples *samples, double value) {
    RESERVE(samples->values, samples->capacity, samples->count + 1);
    samples->values[samples->count++] = value;
}

static int compare_doubles(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double samples_percentile(Samples *samples, size_t percent) {
    if (!samples->count) return NAN;
    qsort(samples->values, samples->count, sizeof *samples->values, compare_doubles);
    return samples->values[CEIL_DIV(samples->count * percent, 100) - 1];
}
