/* The GPU that is really there: its streams, and the memory taken from it. All memory is taken at start-up
 * and given back together. */
#pragma once

#include <cuda_runtime_api.h>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/plan/schedule.h"

typedef struct {
    Gpu gpu;
    int index; /* a thread must cudaSetDevice it first */
    int visible_gpus;
    cudaStream_t streams[STREAM_COUNT];
    cudaEvent_t forked, joined;
    float shared_scale; /* as in Launch */
    SpinGuard guard;

    void **blocks;
    size_t block_count, block_capacity;
    bool exhausted; /* an allocation has failed */
} CudaDevice;

/* It becomes the calling thread's current GPU. */
bool cuda_device_open(CudaDevice *device, const CudaOptions *options, Error *error);
void cuda_device_close(CudaDevice *device);

/* Lets every spin-wait last longer than so many seconds, up to the most that kernels can count. */
enum { LONGEST_SPIN_SECONDS = 2000 };
void device_extend_spins(CudaDevice *device, double seconds);

/* Sets gpu.free_bytes to what is free now. */
bool device_read_free_bytes(CudaDevice *device, Error *error);

/* Cleared memory, or NULL once exhausted. */
void *device_alloc(CudaDevice *device, size_t bytes);

/* Gives each piece a device_alloc of its own. */
Allocator device_allocator(CudaDevice *device);

/* Fills the split-K workspaces as kernels expect them, and adds the guard. */
void device_prepare_workspaces(const CudaDevice *device, Workspaces *workspaces);

/* Empties as many of a rank's partial sums as the fused all-reduce may poll. */
void device_prepare_sums(const CudaDevice *device, View sums);

/* The bytes a second at which the GPU reads a block of its memory, at best. */
double device_bandwidth(const CudaDevice *device, const void *block, size_t bytes);

/* Waits for the main stream, and reports the first failure of anything queued by this thread. */
bool device_finish(const CudaDevice *device, Error *error);

/* As cuda_check, but it names a spin-wait that gave up. */
bool device_check(const CudaDevice *device, cudaError_t status, Error *error);
bool cuda_check(cudaError_t status, Error *error);
