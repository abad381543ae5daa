/* For `nibble inspect`: what a GPU offers a model, found without loading it. */
#pragma once

#include "backend/cuda/cuda_backend.h"
#include "model/inventory.h"

enum { SURVEY_SIZES = 3 };
static const int SURVEY_TOKENS[SURVEY_SIZES] = {1, 32, 2048};

typedef struct {
    const char *by_size[SURVEY_SIZES]; /* constants */
} KindKernels;

typedef struct {
    char name[256];
    size_t total_bytes, free_bytes;
    double bandwidth; /* bytes a second; 0 if there was no room to measure it */
} GpuSurvey;

/* Of the first visible GPU. `kernels` has an entry for each kind. */
bool cuda_survey(const CudaOptions *options, const Inventory *inventory, GpuSurvey *survey,
                 KindKernels *kernels, Error *error);

/* The kernels on a GPU that is not here. It counts as a Hopper only with the family "wgmma". */
void cuda_survey_absent(const CudaOptions *options, const Inventory *inventory, KindKernels *kernels);
