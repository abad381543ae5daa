#include "backend/cuda/kernels/common/primitives.cuh"
#include "backend/cuda/kernels/timing/bandwidth.h"

constexpr int THREADS = READ_THREADS;
constexpr int LOADS = READ_BLOCK_BYTES / 16 / THREADS; /* of a thread */

/* cp.async needs no registers for its data, and the compiler cannot drop it as unused. */
static __global__ void read_all(const uint4 *data, size_t count) {
    __shared__ uint4 sink[LOADS][THREADS];
    pdl_launch_and_wait();
#pragma unroll
    for (int i = 0; i < LOADS; i++) {
        size_t at = ((size_t)blockIdx.x * LOADS + i) * THREADS + threadIdx.x;
        if (at < count) cp_async(shared_address(sink[i] + threadIdx.x), data + at);
    }
    cp_async_commit();
    cp_async_wait<0>();
}

void launch_read(const Launch *launch, const void *data, size_t bytes) {
    launch_kernel<read_all>(launch, (const uint4 *)data, bytes / 16);
}
