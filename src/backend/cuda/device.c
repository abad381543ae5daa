#include "backend/cuda/device.h"

#include <stdio.h>

#include "backend/cuda/kernels/gemm/fp8.h"
#include "backend/cuda/kernels/timing/bandwidth.h"
#include "backend/cuda/plan/cache_size.h"

/* About a minute: far more than any kernel takes, even under a sanitizer or beside another process. */
enum { SPIN_LIMIT = 15 };

bool cuda_check(cudaError_t status, Error *error) {
    return status == cudaSuccess ||
           error_set(error, "CUDA failed with %s: %s", cudaGetErrorName(status), cudaGetErrorString(status));
}

bool device_check(const CudaDevice *device, cudaError_t status, Error *error) {
    if (cuda_check(status, error)) return true;
    uint32_t fault = *(volatile uint32_t *)device->guard.fault;
    if (fault == SPIN_FAULT_NONE) return false;
    if (fault >= SPIN_FAULT_OF_RANK)
        return error_wrap(error, "a reduction gave up waiting for rank %u", fault - SPIN_FAULT_OF_RANK);
    return error_wrap(error, "a kernel gave up waiting for %s",
                      fault == SPIN_FAULT_SPLIT_K ? "another block's split-K partial sums" : "an mbarrier");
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
    device->index = index % device->visible_gpus;
    if (!cuda_check(cudaSetDevice(device->index), error) ||
        !cuda_check(cudaGetDeviceProperties(properties, device->index), error))
        return false;
    if (properties->major < 8)
        return error_set(error, "the %s has compute capability %d.%d, and 8.0 (Ampere) or newer is needed",
                         properties->name, properties->major, properties->minor);
    return true;
}

/* Discrete memory moves data on both edges of its clock. Unified memory's clock need not mean that, so a
 * known card's figure comes first there. */
static double nominal_bandwidth(const struct cudaDeviceProp *properties, int index) {
    Gpu known;
    if (properties->integrated && gpu_by_name(properties->name, &known, &(Error){0})) return known.bandwidth;
    int kilohertz = 0;
    cudaDeviceGetAttribute(&kilohertz, cudaDevAttrMemoryClockRate, index);
    double bandwidth = 2e3 * kilohertz * properties->memoryBusWidth / 8;
    return bandwidth > 0 ? bandwidth : 1e12;
}

static Gpu describe(const struct cudaDeviceProp *properties, int index) {
    Gpu gpu = {.compute_capability = 10 * properties->major + properties->minor,
               .sms = properties->multiProcessorCount,
               .shared_per_sm = (int)properties->sharedMemPerMultiprocessor,
               .shared_per_block = (int)properties->sharedMemPerBlockOptin,
               .l2_bytes = properties->l2CacheSize,
               .bandwidth = nominal_bandwidth(properties, index),
               .fp8 = has_fp8_mma_kernel(),
               .unified_memory = properties->integrated};
    snprintf(gpu.name, sizeof gpu.name, "%s", properties->name);
    return gpu;
}

static void read_memory(const CudaDevice *device, const void *data, size_t bytes) {
    Launch launch = {.grid = {.x = (int)(bytes / READ_BLOCK_BYTES) + 1, .y = 1, .z = 1},
                     .threads = READ_THREADS,
                     .stream = device->streams[MAIN_STREAM]};
    launch_read(&launch, data, bytes);
}

static bool open_streams(CudaDevice *device, Error *error) {
    for (int i = 0; i < STREAM_COUNT; i++)
        if (!cuda_check(cudaStreamCreateWithFlags(&device->streams[i], cudaStreamNonBlocking), error))
            return false;
    cudaEventCreateWithFlags(&device->forked, cudaEventDisableTiming);
    cudaEventCreateWithFlags(&device->joined, cudaEventDisableTiming);
    if (!cuda_check(cudaHostAlloc((void **)&device->guard.fault, sizeof(uint32_t), cudaHostAllocMapped),
                    error))
        return false;
    *device->guard.fault = SPIN_FAULT_NONE;
    device->guard.limit = SPIN_LIMIT;
    return true;
}

bool cuda_device_open(CudaDevice *device, const CudaOptions *options, Error *error) {
    struct cudaDeviceProp properties;
    *device = (CudaDevice){0};
    if (!find_gpu(device, options->index, &properties, error)) return false;
    device->gpu = describe(&properties, device->index);
    if (!gpu_configure(&device->gpu, &options->gpu, error) || !open_streams(device, error)) return false;
    device->shared_scale = (float)properties.sharedMemPerMultiprocessor / (float)device->gpu.shared_per_sm;

    read_memory(device, NULL, 0);
    if (device_finish(device, error)) return device_read_free_bytes(device, error);
    cuda_device_close(device);
    return error_wrap(error, "this nibble may lack kernels for the %s; build it with CUDA_ARCHS=%d%d%s",
                      properties.name, properties.major, properties.minor, properties.major == 9 ? "a" : "");
}

void cuda_device_close(CudaDevice *device) {
    cudaStreamSynchronize(device->streams[MAIN_STREAM]);
    for (size_t i = 0; i < device->block_count; i++) cudaFree(device->blocks[i]);
    free((void *)device->blocks);
    cudaFreeHost(device->guard.fault);
    cudaEventDestroy(device->forked);
    cudaEventDestroy(device->joined);
    for (int i = 0; i < STREAM_COUNT; i++) cudaStreamDestroy(device->streams[i]);
}

void device_extend_spins(CudaDevice *device, double seconds) {
    device->guard.limit += (uint32_t)(MIN(seconds, LONGEST_SPIN_SECONDS) * 1e9 / 0x1p32);
}

bool device_read_free_bytes(CudaDevice *device, Error *error) {
    size_t reported = 0;
    if (!cuda_check(cudaMemGetInfo(&reported, &device->gpu.total_bytes), error)) return false;
    device->gpu.free_bytes = gpu_free_bytes(reported, device->gpu.unified_memory, "");
    return true;
}

void *device_alloc(CudaDevice *device, size_t bytes) {
    void *block = NULL;
    if (device->exhausted || cudaMalloc(&block, MAX(bytes, 1)) != cudaSuccess) {
        device->exhausted = true;
        cudaGetLastError();
        return NULL;
    }
    RESERVE(device->blocks, device->block_capacity, device->block_count + 1);
    device->blocks[device->block_count++] = block;
    cudaMemsetAsync(block, 0, bytes, device->streams[MAIN_STREAM]);
    return block;
}

static void *allocate(void *device, size_t bytes) { return device_alloc(device, bytes); }

Allocator device_allocator(CudaDevice *device) {
    return (Allocator){.allocate = allocate, .context = device};
}

void device_prepare_workspaces(const CudaDevice *device, Workspaces *workspaces) {
    for (int i = 0; i < STREAM_COUNT && workspaces->split_k[i]; i++)
        cudaMemsetAsync(workspaces->split_k[i], 0xFF, SPLIT_K_FLOATS * sizeof(float),
                        device->streams[MAIN_STREAM]);
    workspaces->guard = device->guard;
}

void device_prepare_sums(const CudaDevice *device, View sums) {
    size_t count = MIN(sums.elements, (size_t)SLOT_VALUES);
    if (!count) return;
    float *values = xmalloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++) values[i] = UNTOUCHED_SUM;
    cudaMemcpyAsync(sums.data, values, count * sizeof(float), cudaMemcpyHostToDevice,
                    device->streams[MAIN_STREAM]);
    cudaStreamSynchronize(device->streams[MAIN_STREAM]);
    free(values);
}

double device_bandwidth(const CudaDevice *device, const void *block, size_t bytes) {
    cudaEvent_t start, end;
    cudaEventCreate(&start);
    cudaEventCreate(&end);
    double best = 0;
    for (int i = 0; i < 8; i++) {
        float milliseconds = 0;
        cudaEventRecord(start, device->streams[MAIN_STREAM]);
        read_memory(device, block, bytes);
        cudaEventRecord(end, device->streams[MAIN_STREAM]);
        cudaEventSynchronize(end);
        cudaEventElapsedTime(&milliseconds, start, end);
        best = MAX(best, 1e3 * (double)bytes / milliseconds);
    }
    cudaEventDestroy(start);
    cudaEventDestroy(end);
    return best;
}

bool device_finish(const CudaDevice *device, Error *error) {
    return device_check(device, cudaGetLastError(), error) &&
           device_check(device, cudaStreamSynchronize(device->streams[MAIN_STREAM]), error);
}
