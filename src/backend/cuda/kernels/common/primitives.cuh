/* Instructions and idioms that the kernels share. All exist from sm_80 on, or do nothing there. */
#pragma once

#include <cuda_bf16.h>

#include "backend/cuda/kernels/common/launch.cuh"

#define DEVICE static __device__ __forceinline__

constexpr unsigned ALL_LANES = 0xFFFFFFFF;

/* Programmatic dependent launch (PDL). The trigger, pdl_launch_dependents, lets the next kernel start. The
 * wait, pdl_wait, returns once the previous kernel has ended and its writes are visible.
 *
 * Before its wait a kernel writes no global memory, and reads only what no running kernel writes, such as
 * weights; each kernel says what that is. At least one block must wait: that is what orders a kernel after
 * all earlier ones. */
DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void pdl_launch_and_wait() {
    pdl_launch_dependents();
    pdl_wait();
}

/* Conversions to and from BF16. A word holds two values, the first in its low half. */
DEVICE float low_half(uint32_t pair) { return __uint_as_float(pair << 16); }
DEVICE float high_half(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000); }
DEVICE float to_float(Bf16 value) { return low_half(value); }
DEVICE float to_float(float value) { return value; }
DEVICE Bf16 to_bf16(float value) { return __bfloat16_as_ushort(__float2bfloat16_rn(value)); }

DEVICE uint32_t to_bf16x2(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

/* For a value that all lanes share: tells the compiler so, which frees registers and instructions. */
DEVICE int warp_uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

/* Keeps the compiler from recomputing a value in every iteration of a loop: it cannot see through a shuffle.
 * The whole warp calls it. */
DEVICE int keep_in_register(int value) { return __shfl_sync(ALL_LANES, value, threadIdx.x % 32); }

DEVICE float exp2_approx(float exponent) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
    return result;
}

DEVICE float rcp_approx(float value) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
    return result;
}

DEVICE float sigmoid(float value) { return rcp_approx(1 + exp2_approx(-(float)M_LOG2E * value)); }
DEVICE float silu(float value) { return value * sigmoid(value); }

/* Unsigned integers in the order of the floats; none is 0. */
DEVICE uint32_t ordered_bits(float value) {
    uint32_t bits = __float_as_uint(value + 0.0F);
    return max(1U, (bits >> 31) ? ~bits : (bits | 0x80000000));
}

DEVICE float from_ordered_bits(uint32_t bits) {
    return __uint_as_float((bits >> 31) ? (bits & 0x7FFFFFFF) : ~bits);
}

DEVICE uint32_t shared_address(const void *pointer) { return (uint32_t)__cvta_generic_to_shared(pointer); }

/* Starts a copy of 16 bytes into shared memory. Unless `valid`, it writes zeros and reads nothing. */
DEVICE void cp_async(uint32_t to, const void *from, bool valid = true) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0)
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

/* The destination of a cp.async with a policy must pass through this. ptxas 13.0 makes an illegal instruction
 * of the copy if it can keep part of the address in a uniform register. */
DEVICE uint32_t per_thread_address(uint32_t address) { return address & ~15U; }

/* Unless `wanted`, it leaves shared memory as it is. */
DEVICE void cp_async_if(bool wanted, uint32_t to, const void *from, uint64_t policy) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global.L2::cache_hint [%0], "
                 "[%1], 16, %3; }" ::"r"(to),
                 "l"(from), "r"((int)wanted), "l"(policy)
                 : "memory");
}

DEVICE void cp_async(uint32_t to, const void *from, bool valid, uint64_t policy) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
                 "r"(valid ? 16 : 0), "l"(policy)
                 : "memory");
}

DEVICE void cp_async_8(uint32_t to, const void *from, bool valid) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(valid ? 8 : 0)
                 : "memory");
}

DEVICE void prefetch_l2(const void *from, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/* Returns once all but the latest PENDING groups of this thread's copies have landed. */
template <int PENDING> DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Four 8 x 8 matrices: lane l gives the address of row l % 8 of matrix l / 8. */
DEVICE void ldmatrix(uint32_t (&to)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}

DEVICE void ldmatrix_trans(uint32_t (&to)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}

/* acc [16 x 8] += a [16 x 16] b [16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds
 *   a:   rows g, g + 8, g, g + 8 at the column pairs 2t, 2t, 2t + 8, 2t + 8;
 *   b:   column g at the row pairs 2t and 2t + 8;
 *   acc: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1). */
DEVICE void mma(float (&acc)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* 16 columns of accumulators from 16 * step on, rounded to BF16, as another mma's A operand. */
template <int TILES>
DEVICE void accumulators_operand(const float (&acc)[TILES][4], int step, uint32_t (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        a[i] = to_bf16x2(acc[2 * step + i / 2][i % 2 * 2], acc[2 * step + i / 2][i % 2 * 2 + 1]);
}

/* Four lanes hold a row of four neighbouring mma tiles, a pair of BF16 values of each. Lane t gets all of
 * tile t's, which it can store at once. It is its own inverse, and the whole warp calls it. */
DEVICE uint4 transpose_quad(uint4 pairs) {
    auto exchange = [](uint32_t &low, uint32_t &high, int bit) {
        uint32_t theirs = __shfl_xor_sync(ALL_LANES, threadIdx.x & bit ? low : high, bit);
        low = threadIdx.x & bit ? theirs : low;
        high = threadIdx.x & bit ? high : theirs;
    };
    exchange(pairs.x, pairs.y, 1);
    exchange(pairs.z, pairs.w, 1);
    exchange(pairs.x, pairs.z, 2);
    exchange(pairs.y, pairs.w, 2);
    return pairs;
}

/* A barrier of some of the block's warps. `id` is from 1 to 15. */
DEVICE void named_barrier(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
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
    __shared__ T warp_results[32];
    int lane = threadIdx.x % 32;
    value = warp_reduce(value, combine);
    __syncthreads(); /* an earlier call may still be reading warp_results */
    if (lane == 0) warp_results[threadIdx.x / 32] = value;
    __syncthreads(); /* every warp's result is written */
    return warp_reduce(lane < blockDim.x / 32 ? warp_results[lane] : neutral, combine);
}

template <typename T> DEVICE T block_sum(T value) { return block_reduce(value, Add(), T(0)); }

/* Over the lanes up to this one. */
template <typename T> DEVICE T warp_prefix_sum(T value) {
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        T earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane >= distance) value += earlier;
    }
    return value;
}

DEVICE uint64_t nanoseconds() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}
