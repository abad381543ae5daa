/* Seeded random weights that take no memory: each word is a hash of (seed, name, row, place in the row), so
 * any thread reads the same values in any ranges. Weights have mean zero; codes and zero points cover their
 * whole range, and scales have both signs. */
#pragma once

#include "checkpoint/matrix.h"

typedef struct {
    const char *name; /* copied; different names give independent weights */
    int rows, cols;
    MatrixFormat format; /* a group of 0 means the whole row */
    bool shuffled;       /* gives it a random column order */
    uint64_t seed;
    float deviation; /* of the weights, to within 10%; 0 means 1 / sqrt(cols), which keeps a vector's size */
} DummyOptions;

/* One allocation: release it with free(). */
Matrix *dummy_matrix(const DummyOptions *options);

/* Fills `out` with values spread evenly around `mean`. */
void dummy_vector(const char *name, uint64_t seed, float mean, float deviation, int count, float *out);
