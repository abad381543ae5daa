/* Times the matrix kernels on the shapes of the supported models. docs/dev/testing.md gives the method. */
#pragma once

#include <stdio.h>

#include "backend/cuda/cuda_backend.h"

typedef struct {
    CudaOptions device;
    const char *only; /* a regular expression over "shape,M,format"; NULL for all */
    bool sweep;       /* time every tiling, more roughly, and name it in the peer column */
    FILE *csv;
} KernelBench;

/* False if the GPU fails or a result is wrong. */
bool cuda_bench_kernels(const KernelBench *bench, Error *error);
