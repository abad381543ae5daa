#include "backend/cuda/probes/survey.h"

#include <stdio.h>
#include <string.h>

#include "backend/cuda/device.h"
#include "backend/cuda/probes/kind_kernel.h"
#include "backend/gpu_memory.h"

static void name_kernels(const Gpu *gpu, const Inventory *inventory, KindKernels *kernels) {
    for (size_t i = 0; i < inventory->count; i++)
        for (int size = 0; size < SURVEY_SIZES; size++)
            kernels[i].by_size[size] = kind_kernel(gpu, &inventory->kinds[i], SURVEY_TOKENS[size]);
}

bool cuda_survey(const CudaOptions *options, const Inventory *inventory, GpuSurvey *survey,
                 KindKernels *kernels, Error *error) {
    CudaDevice device;
    if (!cuda_device_open(&device, options, error)) return false;
    size_t reported = 0;
    bool ok = cuda_check(cudaMemGetInfo(&reported, &survey->total_bytes), error);
    snprintf(survey->name, sizeof survey->name, "%s", device.name);
    survey->free_bytes = gpu_free_bytes(reported, device.shares_host_memory, "");
    const size_t bytes = (size_t)1 << 30;
    const void *block = device_alloc(&device, bytes);
    survey->bandwidth = block ? device_bandwidth(&device, block, bytes) : 0;
    name_kernels(&device.gpu, inventory, kernels);
    ok = ok && device_finish(&device, error);
    cuda_device_close(&device);
    return ok;
}

void cuda_survey_absent(const CudaOptions *options, const Inventory *inventory, KindKernels *kernels) {
    bool hopper = strcmp(options->kernel, "wgmma") == 0;
    Gpu typical = {.processors = 132,
                   .shared_bytes = PORTABLE_SHARED_BYTES,
                   .wgmma = hopper,
                   .only_wgmma = hopper,
                   .invariant = options->invariant};
    name_kernels(&typical, inventory, kernels);
}
