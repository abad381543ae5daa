/* Chooses and opens a back end, as the flags and the machine say. Main thread only. */
#pragma once

#include "backend/cuda/cuda_backend.h"
#include "cli/flags/flags.h"

typedef struct {
    Backend *backend; /* not loaded yet; the caller closes it */
    bool gpu;
} Device;

/* Whether --device, or with `auto` the machine, says so. */
bool device_wants_gpu(const Flags *flags);

/* With --device auto, a GPU that is present but unusable is an error, never a reason to take the CPU. */
bool device_open(Device *device, const Flags *flags, Place place, Error *error);

/* Whether --batch-invariant, or else VLLM_BATCH_INVARIANT, is on. */
bool device_invariant(const Flags *flags);

/* For the GPU of this index among those that the process sees. */
CudaOptions device_gpu_options(const Flags *flags, int index);

/* Whether the machine shows this process an NVIDIA GPU, driver or not. `root` is "" outside tests. */
bool device_gpu_present(const char *root);
