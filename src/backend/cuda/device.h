/* The GPU and the memory taken from it. All memory is taken at start-up and given back together. */
#pragma once

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/kernels/launch.h"

typedef struct {
    Gpu gpu;
    Gpu side; /* the same with a second stream, for short work beside the first's */
    cudaEvent_t forked, joined;
    char name[256];
    char kind[64]; /* all that decides which kernels run */
    int visible_gpus;
    bool shares_host_memory;

    size_t used_bytes; /* asked for so far, whether or not it fitted */
    bool exhausted;    /* an allocation failed: go on counting, but launch nothing */
    void **blocks;
    size_t block_count, block_capacity;
} CudaDevice;

/* It becomes the calling thread's current GPU. */
bool cuda_device_open(CudaDevice *device, const CudaOptions *options, Error *error);
void cuda_device_close(CudaDevice *device);

/* What is queued on `side` between the two follows all that `gpu` had before the fork, and precedes all that
 * it gets after the join. */
void device_fork(const CudaDevice *device);
void device_join(const CudaDevice *device);

/* Cleared memory, or NULL once exhausted. */
void *device_alloc(CudaDevice *device, size_t bytes);

/* A copy of host data, or NULL for NULL. */
void *device_copy(CudaDevice *device, const void *data, size_t bytes);

/* The bytes a second at which the GPU reads a block of its memory, at best. */
double device_bandwidth(const CudaDevice *device, const void *block, size_t bytes);

/* Waits for the stream, and reports the first failure of anything queued by this thread. */
bool device_finish(const CudaDevice *device, Error *error);
bool cuda_check(cudaError_t status, Error *error);
