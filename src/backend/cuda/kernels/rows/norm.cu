#include "backend/cuda/kernels/common/primitives.cuh"
#include "backend/cuda/kernels/rows/norm.h"

/* The pending residual add, into a thread's part of a row. */
template <int VECTORS> DEVICE void add_pending(const NormRows &p, int row, float4 (&x)[VECTORS]) {
#pragma unroll 4
    for (int j = 0; j < p.pending.terms; j++) {
        float weight = p.pending.rows ? p.pending.weights[row * p.pending.terms + j] : 1;
        int source_row = p.pending.rows ? p.pending.rows[row * p.pending.terms + j] : j * p.count + row;
        const uint2 *values = (const uint2 *)(p.pending.values + (size_t)source_row * p.hidden);
#pragma unroll
        for (int i = 0; i < VECTORS; i++) {
            int at = threadIdx.x + i * blockDim.x;
            uint2 value = at < p.hidden / 4 && source_row >= 0 ? values[at] : uint2{};
            x[i].x += weight * low_half(value.x);
            x[i].y += weight * high_half(value.x);
            x[i].z += weight * low_half(value.y);
            x[i].w += weight * high_half(value.y);
        }
    }
}

/* A block for each row, which stays in registers: VECTORS times four values a thread. */
template <int VECTORS> static __global__ void __launch_bounds__(1024) norm_rows(const NormRows p) {
    pdl_launch_dependents();

    /* Before the PDL wait, only the norm's weights. */
    float4 x[VECTORS], weight[VECTORS];
    bool valid[VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; i++) {
        valid[i] = threadIdx.x + i * blockDim.x < p.hidden / 4;
        if (valid[i] && p.norm.kind != NORM_NONE)
            weight[i] = ((const float4 *)p.norm.weight)[threadIdx.x + i * blockDim.x];
    }
    pdl_wait();

    /* Load the row, and do the residual add. */
    int row = p.rows ? p.rows[blockIdx.x] : blockIdx.x;
    float4 *residual = (float4 *)(p.x + (size_t)row * (p.stride ? p.stride : p.hidden)) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < VECTORS; i++) x[i] = valid[i] ? residual[i * blockDim.x] : float4{};
    if (p.pending.values) {
        add_pending(p, row, x);
#pragma unroll
        for (int i = 0; i < VECTORS; i++)
            if (valid[i]) residual[i * blockDim.x] = x[i];
    }
    if (p.norm.kind == NORM_NONE) return;

    /* The mean, for a layer norm, and the variance. */
    float mean = 0;
    float squares = 0;
    if (p.norm.kind == NORM_LAYER) {
#pragma unroll
        for (int i = 0; i < VECTORS; i++) mean += x[i].x + x[i].y + x[i].z + x[i].w;
        mean = block_sum(mean) / p.hidden;
    }
#pragma unroll
    for (int i = 0; i < VECTORS; i++) {
        x[i] = {x[i].x - mean, x[i].y - mean, x[i].z - mean, x[i].w - mean};
        if (valid[i]) squares += x[i].x * x[i].x + x[i].y * x[i].y + x[i].z * x[i].z + x[i].w * x[i].w;
    }
    float factor = rsqrtf(block_sum(squares) / p.hidden + p.norm.eps);

    /* Scale and write. */
    uint2 *out = (uint2 *)(p.out + (size_t)blockIdx.x * p.hidden) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < VECTORS; i++)
        if (valid[i])
            out[i * blockDim.x] = {to_bf16x2(x[i].x * factor * weight[i].x, x[i].y * factor * weight[i].y),
                                   to_bf16x2(x[i].z * factor * weight[i].z, x[i].w * factor * weight[i].w)};
}

void launch_norm(const Launch *launch, const NormRows *p) {
    if (norm_vectors(p->hidden) == 2)
        launch_kernel<norm_rows<2>>(launch, *p);
    else
        launch_kernel<norm_rows<4>>(launch, *p);
}

/* A block for each row. */
static __global__ void __launch_bounds__(1024) take_partial_sums(const NormRows p) {
    constexpr int VECTORS = MAX_HIDDEN / 4 / 1024;
    pdl_launch_and_wait();
    float4 x[VECTORS];
    float4 *residual_row = (float4 *)(p.x + (size_t)blockIdx.x * p.hidden);
    uint2 *out = (uint2 *)(p.out + (size_t)blockIdx.x * p.hidden);
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < VECTORS; i++, at += blockDim.x)
        x[i] = at < p.hidden / 4 ? residual_row[at] : float4{};
    add_pending(p, blockIdx.x, x);
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < VECTORS && at < p.hidden / 4; i++, at += blockDim.x) {
        out[at] = {to_bf16x2(x[i].x, x[i].y), to_bf16x2(x[i].z, x[i].w)};
        residual_row[at] = {};
    }
}

void launch_take_partial_sums(const Launch *launch, const NormRows *p) {
    launch_kernel<take_partial_sums>(launch, *p);
}

/* The grid is (rows, the two halves). Two RMS norms in a row need only one pass, for two sums of squares. */
static __global__ void __launch_bounds__(1024) eh_proj_input(const EhProjInput p) {
    pdl_launch_and_wait();
    const float *x = (blockIdx.y ? p.states : p.embedded) + (size_t)blockIdx.x * p.hidden;
    const float *first_weight = blockIdx.y ? p.final_norm.weight : nullptr;
    Norm norm = blockIdx.y ? p.state_norm : p.embed_norm;
    auto weighted = [&](int i) { return first_weight ? x[i] * first_weight[i] : x[i]; };

    float squares = 0;
    float weighted_squares = 0;
    for (int i = threadIdx.x; i < p.hidden; i += blockDim.x) {
        squares += x[i] * x[i];
        weighted_squares += weighted(i) * weighted(i);
    }
    float factor = first_weight ? rsqrtf(block_sum(squares) / p.hidden + p.final_norm.eps) : 1;
    factor *= rsqrtf(factor * factor * block_sum(weighted_squares) / p.hidden + norm.eps);

    for (int i = threadIdx.x; i < p.hidden; i += blockDim.x)
        p.out[((size_t)blockIdx.x * 2 + blockIdx.y) * p.hidden + i] =
            to_bf16(factor * weighted(i) * norm.weight[i]);
}

void launch_eh_proj_input(const Launch *launch, const EhProjInput *p) {
    launch_kernel<eh_proj_input>(launch, *p);
}
