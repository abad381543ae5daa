/* Chooses and opens a back end, as the flags and the machine say. Main thread only. */
#pragma once

#include "backend/cuda/cuda_backend.h"
#include "cli/flags/flags.h"

typedef struct {
    Backend *backend; /* not loaded yet; the caller closes it */
    bool gpu;
    Gpu card; /* if `gpu` */
} Device;

/* With --device auto, a GPU that is present but unusable is an error, never a reason to take the CPU. */
bool device_open(Device *device, const Flags *flags, Place place, Error *error);

/* For `inspect` and --dry-run. With --gpu, or `gpu_bytes` of memory, it is a GPU that need not be there, and
 * has no back end. Otherwise it is this machine's device. */
bool device_open_for_planning(Device *device, const Flags *flags, size_t gpu_bytes, Place place,
                              Error *error);

/* Limits.memory_share */
double device_memory_share(const Device *device, const Flags *flags);

/* Whether --batch-invariant, or else VLLM_BATCH_INVARIANT, is on. */
bool device_invariant(const Flags *flags);

/* For the GPU of this index among those that the process sees. */
CudaOptions device_gpu_options(const Flags *flags, int index);

/* Whether the machine shows this process an NVIDIA GPU, driver or not. `root` is "" outside tests. */
bool device_gpu_present(const char *root);
