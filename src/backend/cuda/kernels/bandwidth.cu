#include "backend/cuda/kernels/bandwidth.h"
#include "backend/cuda/kernels/device.cuh"

constexpr int THREADS = 512, LOADS = 4;

static __global__ void read_all(const uint4 *data, size_t count) {
    __shared__ uint4 sink[LOADS][THREADS];
    enter_kernel();
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        size_t at = ((size_t)blockIdx.x * LOADS + i) * THREADS + threadIdx.x;
        if (at < count) copy_async(shared_address(sink[i] + threadIdx.x), data + at);
    }
    commit_copies();
    await_copies<0>();
}

void launch_read(const Gpu *gpu, const void *data, size_t bytes) {
    launch(gpu, read_all, bytes / 16 / (THREADS * LOADS) + 1, THREADS, 0, (const uint4 *)data, bytes / 16);
}
