/* How a warp norms, rotates and stores heads, for the kernels that fill the KV cache. */
#pragma once

#include "backend/cuda/kernels/attention/kv_cache.cuh"
#include "backend/cuda/kernels/attention/kv_cache.h"

/* Value i of a head, times the norm's weight and rotated, is own * x[i] + other * x[partner]. They need only
 * weights and RowMetadata's results, so they are known before the PDL wait. */
struct RopeCoefficients {
    int partner;
    float own = 1;
    float other = 0;

    RopeCoefficients() = default;
    __device__ __forceinline__ RopeCoefficients(const Rotation &rotation, const float *weight, int row, int i)
        : partner(i) {
        if (i < rotation.dims) {
            int half = rotation.dims / 2;
            bool second = rotation.interleaved ? i % 2 : i >= half;
            float2 cos_sin = __ldcg((const float2 *)rotation.cos_sin + row * half +
                                    (rotation.interleaved ? i / 2 : i - second * half));
            partner += (second ? -1 : 1) * (rotation.interleaved ? 1 : half);
            own = cos_sin.x;
            other = second ? cos_sin.y : -cos_sin.y;
            if (weight) other *= weight[partner];
        }
        if (weight) own *= weight[i];
    }
};

/* A warp holds a head in pairs. This is the place of a lane's value j. */
DEVICE int own_index(int j) { return j / 2 * 64 + (int)threadIdx.x % 32 * 2 + j % 2; }

/* The orthonormal Hadamard transform of each block of a warp's head. */
template <int COUNT> DEVICE void hadamard_transform(float (&own)[COUNT], int width) {
    int block = HADAMARD_BLOCK(width);
    float factor = rsqrtf((float)block);
#pragma unroll
    for (int j = 0; j < COUNT; j += 2) {
        float low = own[j];
        own[j] = (low + own[j + 1]) * factor;
        own[j + 1] = (low - own[j + 1]) * factor;
    }
#pragma unroll 1
    for (int lanes = 1; 2 * lanes < block; lanes *= 2) {
        float sign = threadIdx.x & lanes ? -1 : 1;
#pragma unroll
        for (int j = 0; j < COUNT; j++)
            own[j] = fmaf(sign, own[j], __shfl_xor_sync(ALL_LANES, own[j], lanes));
    }
}

/* Where some heads' values go. */
struct Destination {
    void *values;
    int head_step; /* in values */
    bool fp8 = false;
    float fp8_factor = 1;
    Bf16 *scale = nullptr; /* in an INT8 cache, the first head's */

    __device__ __forceinline__ void store_pair(int head, int i, float low, float high) const {
        int pair = (head * head_step + i) / 2;
        if (fp8)
            ((uint16_t *)values)[pair] = to_fp8x2(low * fp8_factor, high * fp8_factor);
        else
            ((uint32_t *)values)[pair] = to_bf16x2(low, high);
    }

    /* A whole head into an INT8 cache, by a whole warp. */
    template <int COUNT>
    __device__ __forceinline__ void store_int8(int head, int width, const float (&own)[COUNT]) const {
        float peak = INT8_CACHE_LEAST_PEAK;
#pragma unroll
        for (int j = 0; j < COUNT; j++) peak = fmaxf(peak, own_index(j) < width ? fabsf(own[j]) : 0);
        peak = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(peak)));
        Bf16 rounded = to_bf16(peak * (1.0F / INT8_MAX));
        if (threadIdx.x % 32 == 0) scale[head * 2 * KV_PAGE_TOKENS] = rounded;
        float factor = rcp_approx(to_float(rounded));
        auto code = [&](int j) { return __float2int_rn(own[j] * factor) + INT8_CACHE_ZERO; };
#pragma unroll
        for (int j = 0; j < COUNT && own_index(j) < width; j += 2)
            ((uint16_t *)values)[(head * head_step + own_index(j)) / 2] =
                (uint16_t)(code(j) | code(j + 1) << 8);
    }
};

/* The row's records from a KV head on, from their value `first` on. */
DEVICE Destination cache_destination(const CacheView &cache, const int32_t *cache_indices, int row,
                                     int kv_head, int first, float factor) {
    int index = __ldcg(cache_indices + row * MAX_CACHE_GROUPS + cache.group);
    uint8_t *record = record_at(cache, index / KV_PAGE_TOKENS, kv_head, index % KV_PAGE_TOKENS);
    Bf16 *scales = (Bf16 *)scales_at(cache, index / KV_PAGE_TOKENS, kv_head, index % KV_PAGE_TOKENS);
    return {.values = record + first * cache.value_bytes,
            .head_step = KV_PAGE_TOKENS * cache.record_values,
            .fp8 = cache.value_bytes == 1,
            .fp8_factor = factor,
            .scale = cache.scales_at ? scales + (first > 0) : nullptr};
}

/* Heads of a row that share their norm and rotation. */
template <typename T> struct HeadRun {
    const T *values;
    int width;
    int count = 1;
    int step = 0;
    bool transforms = false; /* with an INT8 cache, after the rotation: keys and queries do */
};

/* One warp does the PDL wait, and norms and rotates up to HEADS heads of at most 64 * PAIRS values. They go
 * to `to`, which may be where they came from, and to `also` unless that is NULL. INT8 is whether the cache
 * is; the registers that this takes would slow the others. */
template <int PAIRS, int HEADS, bool INT8, typename T>
DEVICE void norm_and_rotate(HeadRun<T> from, const Norm &norm, const Rotation &rotation, int row,
                            Destination to, Destination also = {}) {
    /* Before the PDL wait: the norm's weights and the rotation. */
    RopeCoefficients coefficients[2 * PAIRS];
#pragma unroll
    for (int j = 0; j < 2 * PAIRS; j++)
        coefficients[j] = {rotation, norm.kind == NORM_NONE ? nullptr : norm.weight, row,
                           min(own_index(j), from.width - 1)};
    pdl_wait();

    /* Load the lane's values, and their partners in the rotation. */
    float values[HEADS][2 * PAIRS], partners[HEADS][2 * PAIRS];
#pragma unroll
    for (int head = 0; head < HEADS; head++) {
        const T *own = from.values + min(head, from.count - 1) * from.step;
#pragma unroll
        for (int j = 0; j < 2 * PAIRS; j++) {
            values[head][j] = own_index(j) < from.width ? to_float(own[own_index(j)]) : 0;
            partners[head][j] = rotation.dims ? to_float(own[coefficients[j].partner]) : 0;
        }
    }
    __syncwarp(); /* every lane has read its partners, which a store in place overwrites */

#pragma unroll
    for (int head = 0; head < HEADS && head < from.count; head++) {
        /* The norm's mean and factor. */
        float(&own)[2 * PAIRS] = values[head];
        float mean = 0;
        float squares = 0;
        float factor = 1;
        if (norm.kind == NORM_LAYER) {
#pragma unroll
            for (int j = 0; j < 2 * PAIRS; j++) mean += own[j];
            mean = warp_reduce(mean, Add()) / from.width;
        }
        if (norm.kind != NORM_NONE) {
#pragma unroll
            for (int j = 0; j < 2 * PAIRS; j++)
                squares += own_index(j) < from.width ? (own[j] - mean) * (own[j] - mean) : 0;
            factor = rsqrtf(warp_reduce(squares, Add()) * rcp_approx(from.width) + norm.eps);
        }

        /* Norm, rotate and store. */
#pragma unroll
        for (int j = 0; j < 2 * PAIRS; j++)
            own[j] = factor * fmaf(coefficients[j].own, own[j] - mean,
                                   rotation.dims ? coefficients[j].other * (partners[head][j] - mean) : 0);
        if (INT8 && from.transforms) hadamard_transform(own, from.width);
        if (INT8 && to.scale) {
            to.store_int8(head, from.width, own);
            continue;
        }
#pragma unroll
        for (int j = 0; j < 2 * PAIRS && own_index(j) < from.width; j += 2) {
            to.store_pair(head, own_index(j), own[j], own[j + 1]);
            if (also.values) also.store_pair(head, own_index(j), own[j], own[j + 1]);
        }
    }
}

template <int HEADS, bool INT8> DEVICE void store_latent_block(const StoreLatent &p, int block) {
    pdl_launch_dependents();
    int query_warps = CEIL_DIV(p.heads, HEADS);
    int item = (block * blockDim.x + threadIdx.x) / 32;
    int row = item / (query_warps + 2);
    int warp = item % (query_warps + 2);
    int dims = p.rotation.dims;
    if (row >= p.count || (!dims && warp <= query_warps)) return pdl_wait();

    /* The last two warps: the latent is only normed, and the rotary key only rotated. */
    if (warp >= query_warps) {
        const float *latent = p.latents + (size_t)row * p.latent_stride;
        Destination record = cache_destination(p.cache, p.cache_indices, row, 0,
                                               warp == query_warps ? p.latent_dim : 0, p.factor);
        if (warp == query_warps)
            return norm_and_rotate<1, 1, INT8>(
                HeadRun<float>{.values = latent + p.latent_dim, .width = dims, .transforms = true}, {},
                p.rotation, row, record);
        return norm_and_rotate<MAX_LATENT_DIM / 64, 1, INT8>(HeadRun<float>{latent, p.latent_dim}, p.norm, {},
                                                             row, record);
    }

    /* The others: the rotary ends of queries. */
    size_t query = (size_t)row * p.heads + warp * HEADS;
    Bf16 *values = p.q + query * (p.nope_dim + dims) + p.nope_dim;
    HeadRun<Bf16> from = {.values = values,
                          .width = dims,
                          .count = p.heads - warp * HEADS,
                          .step = p.nope_dim + dims,
                          .transforms = true};
    Destination in_place = {.values = values, .head_step = from.step};
    Destination absorbed = {.values = p.absorbed + query * (p.latent_dim + dims) + p.latent_dim,
                            .head_step = p.latent_dim + dims};
    bool absorbs = row < p.absorbed_rows;
    norm_and_rotate<1, HEADS, INT8>(from, {}, p.rotation, row, absorbs ? absorbed : in_place,
                                    absorbs && p.rotates_q ? in_place : Destination{});
}
