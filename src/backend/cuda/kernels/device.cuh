/* Instructions and idioms that the kernels share. All exist from sm_80 on, or do nothing there. */
#pragma once

#include <cuda_bf16.h>

#include "backend/cuda/kernels/launch.h"

#define DEVICE static __device__ __forceinline__

constexpr unsigned ALL_LANES = 0xFFFFFFFF;

/* Every kernel calls both. Before await_inputs it may read only what no kernel writes, such as weights, and
 * write nothing. At least one block must wait: that is what orders a kernel after all earlier ones. */
DEVICE void release_successor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void enter_kernel() {
    release_successor();
    await_inputs();
}

/* Each `cluster` blocks run at the same time and can reach each other's shared memory. Over 1 needs sm_90. */
template <typename... Parameters, typename... Arguments>
static void launch_clusters(const Gpu *gpu, void (*kernel)(Parameters...), dim3 grid, unsigned cluster,
                            int threads, int shared_bytes, Arguments... arguments) {
    cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, MAX(shared_bytes, 32 * 1024));
    /* Kernels that split L1 and shared memory differently cannot share a processor, and so cannot overlap. */
    cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100);
    cudaLaunchAttribute attributes[2] = {};
    cudaLaunchConfig_t config = {grid, dim3(threads), (size_t)shared_bytes, gpu->stream, attributes, 0};
    if (gpu->overlap) {
        attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
        attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (cluster > 1) {
        attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
        attributes[config.numAttrs++].val.clusterDim = {cluster, 1, 1};
    }
    cudaLaunchKernelEx(&config, kernel, arguments...);
}

template <typename... Parameters, typename... Arguments>
static void launch(const Gpu *gpu, void (*kernel)(Parameters...), dim3 grid, int threads, int shared_bytes,
                   Arguments... arguments) {
    launch_clusters(gpu, kernel, grid, 1, threads, shared_bytes, arguments...);
}

/* For a short kernel that has a block for each processor at most. Blocks that start early go wherever there
 * is room, and pile up on a few processors. But if every kernel takes one of two seats on every processor,
 * each inherits the seats of the last but one. Blocks from `blocks` on must only enter_kernel. */
template <typename... Parameters, typename... Arguments>
static void launch_seated(const Gpu *gpu, void (*kernel)(Parameters...), int blocks, int threads,
                          int shared_bytes, Arguments... arguments) {
    if (gpu->overlap)
        blocks = MAX(blocks, gpu->processors), shared_bytes = MAX(shared_bytes, gpu->seat_bytes);
    launch(gpu, kernel, blocks, threads, shared_bytes, arguments...);
}

/* Two blocks that ask for this much cannot share a processor. */
static inline int over_half_shared(const Gpu *gpu) { return gpu->shared_bytes / 2 + 1024; }

DEVICE float low_half(uint32_t pair) { return __uint_as_float(pair << 16); }
DEVICE float high_half(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000); }
DEVICE float widen(Bf16 value) { return low_half(value); }
DEVICE float widen(float value) { return value; }
DEVICE Bf16 narrow(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }

DEVICE uint32_t narrow_pair(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* For a value that all lanes share: tells the compiler so, which frees registers and instructions. */
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

/* Keeps the compiler from working a value out anew in every turn of a loop. */
DEVICE int settled(int value) { return __shfl_sync(ALL_LANES, value, threadIdx.x % 32); }

DEVICE float power_of_two(float exponent) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
    return result;
}

DEVICE float reciprocal(float value) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
    return result;
}

/* Unsigned integers in the order of the floats; none is 0. */
DEVICE uint32_t ordered(float value) {
    uint32_t bits = __float_as_uint(value + 0.0F);
    return max(1U, bits >> 31 ? ~bits : bits | 0x80000000);
}

DEVICE float from_ordered(uint32_t key) { return __uint_as_float(key >> 31 ? key & 0x7FFFFFFF : ~key); }

DEVICE uint32_t shared_address(const void *pointer) { return (uint32_t)__cvta_generic_to_shared(pointer); }

/* Starts a copy of 16 bytes into shared memory. Unless `real`, it writes zeros and reads nothing. */
DEVICE void copy_async(uint32_t to, const void *from, bool real = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0)
                 : "memory");
}

/* What is read once should leave L2 first. Otherwise it pushes out the activations and the kernels' own code,
 * and every small kernel starts with trips to memory. */
DEVICE uint64_t cache_policy(bool read_once) {
    uint64_t policy;
    if (read_once)
        asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else
        asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

/* The target of a copy with a policy must pass through this. ptxas 13.0 makes an illegal instruction of the
 * copy if it can keep part of the address in a uniform register. */
DEVICE uint32_t whole_address(uint32_t address) { return address & ~15U; }

DEVICE void copy_async_if(bool wanted, uint32_t to, const void *from, uint64_t policy) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global.L2::cache_hint [%0], "
                 "[%1], 16, %3; }" ::"r"(to),
                 "l"(from), "r"((int)wanted), "l"(policy)
                 : "memory");
}

DEVICE void copy_async(uint32_t to, const void *from, bool real, uint64_t policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
                 "r"(real ? 16 : 0), "l"(policy)
                 : "memory");
}

DEVICE void copy_8_async(uint32_t to, const void *from, bool real) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(real ? 8 : 0)
                 : "memory");
}

DEVICE void prefetch_l2(const void *from, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Four 8 x 8 matrices: lane l gives the address of row l % 8 of matrix l / 8. */
DEVICE void load_matrices(uint32_t (&to)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&to)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}

/* sum [16 x 8] += a [16 x 16] b [16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds
 *   a:   rows g, g + 8, g, g + 8 at the column pairs 2t, 2t, 2t + 8, 2t + 8;
 *   b:   column g at the row pairs 2t and 2t + 8;
 *   sum: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1). */
DEVICE void mma(float (&sum)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

struct Add {
    template <typename T> __device__ T operator()(T a, T b) const { return a + b; }
};

struct Max {
    template <typename T> __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

/* Over each aligned run of LANES lanes; all of them get the result. */
template <int LANES = 32, typename T, typename Combine> DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int step = LANES / 2; step; step /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
    return value;
}

/* Every thread of the block calls it and gets the result. */
template <typename T, typename Combine> DEVICE T block_reduce(T value, Combine combine, T neutral) {
    __shared__ T of_warp[32];
    int lane = threadIdx.x % 32;
    value = warp_reduce(value, combine);
    __syncthreads();
    if (lane == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_reduce(lane < blockDim.x / 32 ? of_warp[lane] : neutral, combine);
}

template <typename T> DEVICE T block_sum(T value) { return block_reduce(value, Add(), T(0)); }
