/* For `nibble check`: runs one kind of a model's matrices on the GPU. */
#pragma once

#include "backend/cuda/cuda_backend.h"
#include "model/inventory.h"

typedef struct {
    int tokens; /* set by the caller, in rising order */
    const char *kernel;
    bool right;
    double error;   /* as gemm_case_error gives it */
    double seconds; /* with weights that are not in L2; 0 unless right */
} KindResult;

/* Runs random weights of the kind's shape and format. A wrong result is no failure, but a GPU's fault is. */
bool cuda_check_matrices(const CudaOptions *options, const MatrixKind *kind, bool fp8_inputs,
                         KindResult *results, int count, Error *error);
