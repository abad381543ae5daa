/* For `nibble check` and `nibble inspect`: what the GPU makes of one kind of a model's matrices.
 * `kernel` is the family, as for cuda_backend_open. */
#pragma once

#include "base/error.h"
#include "model/inventory.h"

typedef struct {
    int tokens; /* set by the caller, in rising order */
    char kernel[32];
    bool right;
    double error;   /* as trial_error gives it */
    double seconds; /* with weights that are not in L2; 0 unless right */
} KindResult;

/* Runs random weights of the kind's shape and format. A wrong result is no failure, but a GPU's fault is. */
bool cuda_try_kind(const char *kernel, const MatrixKind *kind, KindResult *results, int count, Error *error);
