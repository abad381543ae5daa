#include "backend/cuda/device.h"

#include <stdio.h>
#include <string.h>

#include "backend/cuda/kernels/bandwidth.h"

bool cuda_check(cudaError_t status, Error *error) {
    return status == cudaSuccess ||
           error_set(error, "CUDA failed with %s: %s", cudaGetErrorName(status), cudaGetErrorString(status));
}

static bool find_gpu(CudaDevice *device, int index, struct cudaDeviceProp *properties, Error *error) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver / 1000 < CUDART_VERSION / 1000) {
        if (!driver)
            return error_set(error, "no NVIDIA driver was found; install one for CUDA %d or newer",
                             CUDART_VERSION / 1000);
        return error_set(error, "the NVIDIA driver is for CUDA %d.%d; install one for CUDA %d or newer",
                         driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
    }
    if (!cuda_check(cudaGetDeviceCount(&device->visible_gpus), error)) return false;
    device->gpu.index = index % device->visible_gpus;
    if (!cuda_check(cudaSetDevice(device->gpu.index), error) ||
        !cuda_check(cudaGetDeviceProperties(properties, device->gpu.index), error))
        return false;
    if (properties->major < 8)
        return error_set(error, "the %s has compute capability %d.%d, and 8.0 (Ampere) or newer is needed",
                         properties->name, properties->major, properties->minor);
    return true;
}

static bool asks_for(const CudaOptions *options, const char *family) {
    return options->kernel && strcmp(options->kernel, family) == 0;
}

bool cuda_device_open(CudaDevice *device, const CudaOptions *options, Error *error) {
    struct cudaDeviceProp properties;
    *device = (CudaDevice){0};
    if (!find_gpu(device, options->index, &properties, error)) return false;
    bool hopper = properties.major == 9;
    if (asks_for(options, "wgmma") && !hopper)
        return error_set(error, "--kernel wgmma needs a Hopper GPU, and this is the %s; pass --kernel auto",
                         properties.name);
    /* --kernel mma runs what a card without Hopper's instructions or shared memory would. */
    bool portable = asks_for(options, "mma");
    device->gpu =
        (Gpu){.index = device->gpu.index,
              .processors = properties.multiProcessorCount,
              .shared_bytes = portable ? PORTABLE_SHARED_BYTES : (int)properties.sharedMemPerBlockOptin,
              .seat_bytes = (int)properties.sharedMemPerMultiprocessor / 3,
              .overlap = properties.major >= 9,
              .wgmma = hopper && !portable,
              .only_wgmma = asks_for(options, "wgmma"),
              .invariant = options->invariant};
    device->shares_host_memory = properties.integrated;
    snprintf(device->name, sizeof device->name, "%s", properties.name);
    snprintf(device->kind, sizeof device->kind, "sm_%d%d with %d processors", properties.major,
             properties.minor, properties.multiProcessorCount);
    if (!cuda_check(cudaStreamCreateWithFlags(&device->gpu.stream, cudaStreamNonBlocking), error))
        return false;
    device->side = device->gpu;
    cudaStreamCreateWithFlags(&device->side.stream, cudaStreamNonBlocking);
    cudaEventCreateWithFlags(&device->forked, cudaEventDisableTiming);
    cudaEventCreateWithFlags(&device->joined, cudaEventDisableTiming);

    launch_read(&device->gpu, NULL, 0);
    if (device_finish(device, error)) return true;
    cuda_device_close(device);
    return error_wrap(error, "this nibble may lack kernels for the %s; build it with CUDA_ARCHS=%d%d%s",
                      properties.name, properties.major, properties.minor, hopper ? "a" : "");
}

void cuda_device_close(CudaDevice *device) {
    cudaStreamSynchronize(device->gpu.stream);
    for (size_t i = 0; i < device->block_count; i++) cudaFree(device->blocks[i]);
    free((void *)device->blocks);
    cudaEventDestroy(device->forked), cudaEventDestroy(device->joined);
    cudaStreamDestroy(device->gpu.stream), cudaStreamDestroy(device->side.stream);
}

void device_fork(const CudaDevice *device) {
    cudaEventRecord(device->forked, device->gpu.stream);
    cudaStreamWaitEvent(device->side.stream, device->forked, 0);
}

void device_join(const CudaDevice *device) {
    cudaEventRecord(device->joined, device->side.stream);
    cudaStreamWaitEvent(device->gpu.stream, device->joined, 0);
}

void *device_alloc(CudaDevice *device, size_t bytes) {
    device->used_bytes += bytes;
    void *block = NULL;
    if (device->exhausted || cudaMalloc(&block, MAX(bytes, 1)) != cudaSuccess) {
        device->exhausted = true;
        cudaGetLastError();
        return NULL;
    }
    RESERVE(device->blocks, device->block_capacity, device->block_count + 1);
    device->blocks[device->block_count++] = block;
    cudaMemsetAsync(block, 0, bytes, device->gpu.stream);
    return block;
}

void *device_copy(CudaDevice *device, const void *data, size_t bytes) {
    void *block = data ? device_alloc(device, bytes) : NULL;
    /* From ordinary memory, the call returns only once it has taken the bytes. */
    if (block) cudaMemcpyAsync(block, data, bytes, cudaMemcpyHostToDevice, device->gpu.stream);
    return block;
}

double device_bandwidth(const CudaDevice *device, const void *block, size_t bytes) {
    cudaEvent_t start, end;
    cudaEventCreate(&start), cudaEventCreate(&end);
    double best = 0;
    for (int i = 0; i < 8; i++) {
        float milliseconds = 0;
        cudaEventRecord(start, device->gpu.stream);
        launch_read(&device->gpu, block, bytes);
        cudaEventRecord(end, device->gpu.stream);
        cudaEventSynchronize(end);
        cudaEventElapsedTime(&milliseconds, start, end);
        best = MAX(best, 1e3 * (double)bytes / milliseconds);
    }
    cudaEventDestroy(start), cudaEventDestroy(end);
    return best;
}

bool device_finish(const CudaDevice *device, Error *error) {
    return cuda_check(cudaGetLastError(), error) &&
           cuda_check(cudaStreamSynchronize(device->gpu.stream), error);
}
