/* How a block rounds the row that it holds in its registers. */
#pragma once

#include <cuda_fp8.h>

#include "backend/cuda/kernels/common/primitives.cuh"
#include "backend/cuda/kernels/rows/fp8_rows.h"

/* Returns what the values of a row with this largest magnitude are multiplied by. One thread `writes` its
 * scale. */
DEVICE float choose_fp8_scale(uint8_t *row, int cols, float peak, bool writes) {
    peak = fmaxf(peak, FP8_INPUT_LEAST_PEAK);
    if (writes) *(float *)(row + fp8_scale_at(cols)) = peak * (1 / FP8_LARGEST);
    return FP8_LARGEST / peak;
}

DEVICE uint32_t to_fp8x4(float4 values, float factor) {
    return __nv_fp8x4_e4m3(float4{values.x * factor, values.y * factor, values.z * factor, values.w * factor})
        .__x;
}

/* x[i] is the row's vector number threadIdx.x + i * blockDim.x, or zeros past its end. */
template <int VECTORS> DEVICE void store_fp8_row(uint8_t *row, int cols, const float4 (&x)[VECTORS]) {
    float peak = 0;
#pragma unroll
    for (float4 v : x)
        peak = fmaxf(fmaxf(peak, fmaxf(fabsf(v.x), fabsf(v.y))), fmaxf(fabsf(v.z), fabsf(v.w)));
    float factor = choose_fp8_scale(row, cols, block_reduce(peak, Max(), 0.0F), threadIdx.x == 0);

    /* Lanes that are 8 columns apart interleave their codes. */
    bool later = threadIdx.x & 2;
    int word = threadIdx.x / 4 * 4 + threadIdx.x % 2 * 2 + later;
#pragma unroll
    for (int i = 0; i < VECTORS; i++, word += blockDim.x) {
        uint32_t own = to_fp8x4(x[i], factor);
        uint32_t codes = __byte_perm(own, __shfl_xor_sync(ALL_LANES, own, 2), later ? 0x3726 : 0x5140);
        if (4 * word < fp8_scale_at(cols)) ((uint32_t *)row)[word] = codes;
    }
}
