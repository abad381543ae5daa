/* For tests that need a GPU. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>

#include <cmocka.h>

#include "backend/cuda/device.h"

/* ctest reports 77 as skipped. With NIBBLE_REQUIRE_GPU set, it is a failure. */
static inline int status_without_gpu(void) {
    const char *required = getenv("NIBBLE_REQUIRE_GPU");
    return required && *required ? 1 : 77;
}

/* Says why, if there is none. */
static inline bool find_gpu(void) {
    CudaDevice device;
    Error error;
    if (!cuda_device_open(&device, &(CudaOptions){0}, &error)) {
        printf("Not run, for want of a GPU: %s\n", error.message);
        return false;
    }
    cuda_device_close(&device);
    return true;
}

static inline void *copy_to_gpu(CudaDevice *device, const void *data, size_t bytes) {
    void *block = device_alloc(device, bytes);
    CHECK(block);
    cudaMemcpyAsync(block, data, bytes, cudaMemcpyHostToDevice, device->streams[MAIN_STREAM]);
    return block;
}

/* After all that was queued, which must succeed. */
static inline void copy_from_gpu(const CudaDevice *device, void *to, const void *from, size_t bytes) {
    Error error;
    cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, device->streams[MAIN_STREAM]);
    if (!device_finish(device, &error)) fail_msg("%s", error.message);
}
