/* Measurements of one kind. A zeroed Samples is empty; the caller frees `values`. */
#pragma once

#include <stddef.h>

typedef struct {
    double *values;
    size_t count, capacity;
} Samples;

void samples_add(Samples *samples, double value);

/* By nearest rank, for which it sorts the values. NaN without any. */
double samples_percentile(Samples *samples, size_t percent);
