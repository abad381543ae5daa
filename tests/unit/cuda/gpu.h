/* For tests that need a GPU. */
#pragma once

#include <stdio.h>

#include "backend/cuda/device.h"

enum { SKIPPED = 77 }; /* the exit status that ctest reports as such */

/* Says why, if there is none. */
static inline bool find_gpu(void) {
    CudaDevice device;
    Error error;
    if (!cuda_device_open(&device, &(CudaOptions){0}, &error)) {
        printf("Skipped, for want of a GPU: %s\n", error.message);
        return false;
    }
    cuda_device_close(&device);
    return true;
}
