/* The CUDA back end. Built only where a toolkit was found; NIBBLE_CUDA is then defined. */
#pragma once

#include "backend/backend.h"

typedef struct {
    const char *kernel; /* the family of kernels: "mma", "wgmma", or "auto" or NULL to choose by shape */
    int index;          /* among the visible GPUs; past them it wraps around, which the caller must refuse */
    bool invariant;     /* a row's results have the same bits, whatever else its step holds */
} CudaOptions;

/* Without a usable GPU: NULL, and a message that names what is needed. */
Backend *cuda_backend_open(const CudaOptions *options, Error *error);
