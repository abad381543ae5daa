/* Chooses and opens a back end: the only code that names one. */
#pragma once

#include "backend/backend.h"
#include "cli/flags.h"

typedef struct {
    Backend *backend; /* not loaded yet; the caller closes it */
    bool gpu;
} Device;

/* With --device auto, a GPU that is present but unusable is an error, never a reason to take the CPU. */
bool device_open(Device *device, const Flags *flags, Place place, Error *error);

/* Whether --batch-invariant, or else VLLM_BATCH_INVARIANT, is on. */
bool device_invariant(const Flags *flags);

/* Whether the machine shows this process an NVIDIA GPU, driver or not. `root` is "" outside tests. */
bool device_gpu_present(const char *root);
