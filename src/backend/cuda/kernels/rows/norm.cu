#include "backend/cuda/kernels/rows/fp8_rows.cuh"
#include "backend/cuda/kernels/rows/norm.h"

/* A pending residual add. With PendingAdd.rows, lane j of each warp has the row and the weight of term j. */
struct PendingTerms {
    int source_row = -1;
    float weight = 1;

    /* It reads PendingAdd's rows and weights, which are known before the PDL wait. */
    __device__ __forceinline__ PendingTerms(const NormRows &p) {
        int term = threadIdx.x % 32;
        if (!p.pending.rows || term >= p.pending.terms) return;
        source_row = __ldcg(p.pending.rows + blockIdx.x * p.pending.terms + term);
        weight = __ldcg(p.pending.weights + blockIdx.x * p.pending.terms + term);
    }

    /* Into a thread's part of the row. The loads of a batch of terms all start before any is used. */
    template <int VECTORS>
    __device__ __forceinline__ void add(const NormRows &p, float4 (&x)[VECTORS]) const {
        constexpr int BATCH = VECTORS <= 2 ? 8 : 2;
#pragma unroll 1
        for (int first = 0; p.pending.values && first < p.pending.terms; first += BATCH) {
            uint2 values[BATCH][VECTORS];
#pragma unroll
            for (int j = 0; j < BATCH; j++) {
                int row = __shfl_sync(ALL_LANES, source_row, first + j);
                if (!p.pending.rows && first + j < p.pending.terms) row = (first + j) * p.count + blockIdx.x;
                const uint2 *from = (const uint2 *)(p.pending.values + (size_t)row * p.hidden);
#pragma unroll
                for (int i = 0, at = threadIdx.x; i < VECTORS; i++, at += blockDim.x)
                    values[j][i] = at < p.hidden / 4 && row >= 0 ? __ldcg(from + at) : uint2{};
            }
#pragma unroll
            for (int j = 0; j < BATCH; j++) {
                float factor = __shfl_sync(ALL_LANES, weight, first + j);
#pragma unroll
                for (int i = 0; i < VECTORS; i++) {
                    x[i].x += factor * low_half(values[j][i].x);
                    x[i].y += factor * high_half(values[j][i].x);
                    x[i].z += factor * low_half(values[j][i].y);
                    x[i].w += factor * high_half(values[j][i].y);
                }
            }
        }
    }
};

static_assert(MAX_TOP_K <= 32);

/* A block for each row, which stays in registers: VECTORS times four values a thread. */
template <int VECTORS, bool FP8 = false>
static __global__ void __launch_bounds__(1024) norm_rows(const NormRows p) {
    pdl_launch_dependents();

    /* Before the PDL wait, the norm's weights and the pending terms. */
    PendingTerms pending(p);
    float4 x[VECTORS], weight[VECTORS];
    bool valid[VECTORS];
#pragma unroll
    for (int i = 0; i < VECTORS; i++) {
        valid[i] = threadIdx.x + i * blockDim.x < p.hidden / 4;
        if (VECTORS == 2 && valid[i] && p.norm.kind != NORM_NONE)
            weight[i] = ((const float4 *)p.norm.weight)[threadIdx.x + i * blockDim.x];
    }
    pdl_wait();

    /* Load the row, and do the residual add. */
    int row = p.rows ? p.rows[blockIdx.x] : blockIdx.x;
    float4 *residual = (float4 *)(p.x + (size_t)row * (p.stride ? p.stride : p.hidden)) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < VECTORS; i++) x[i] = valid[i] ? residual[i * blockDim.x] : float4{};
    if (p.pending.values) {
        pending.add(p, x);
#pragma unroll
        for (int i = 0; i < VECTORS; i++)
            if (valid[i]) residual[i * blockDim.x] = x[i];
    }
    if (p.norm.kind == NORM_NONE) return;

        /* With four vectors, registers have room for the weights only now. */
#pragma unroll
    for (int i = 0; i < VECTORS; i++)
        if (VECTORS > 2 && valid[i])
            weight[i] = ((const float4 *)p.norm.weight)[threadIdx.x + i * blockDim.x];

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
    for (int i = 0; i < VECTORS; i++) {
        x[i] = valid[i] ? float4{x[i].x * factor * weight[i].x, x[i].y * factor * weight[i].y,
                                 x[i].z * factor * weight[i].z, x[i].w * factor * weight[i].w}
                        : float4{};
        if (valid[i]) out[i * blockDim.x] = {to_bf16x2(x[i].x, x[i].y), to_bf16x2(x[i].z, x[i].w)};
    }
    if constexpr (FP8) store_fp8_row(p.fp8_out + (size_t)blockIdx.x * fp8_row_bytes(p.hidden), p.hidden, x);
}

void launch_norm(const Launch *launch, const NormRows *p) {
    CHECK(!p->fp8_out || p->vectors == 4);
    if (p->fp8_out)
        launch_kernel<norm_rows<4, true>>(launch, *p);
    else if (p->vectors == 2)
        launch_kernel<norm_rows<2>>(launch, *p);
    else
        launch_kernel<norm_rows<4>>(launch, *p);
}

/* A block for each row. */
static __global__ void __launch_bounds__(1024) take_partial_sums(const NormRows p) {
    constexpr int VECTORS = MAX_HIDDEN / 4 / 1024;
    pdl_launch_dependents();
    PendingTerms pending(p);
    pdl_wait();
    float4 x[VECTORS];
    float4 *residual_row = (float4 *)(p.x + (size_t)blockIdx.x * p.hidden);
    uint2 *out = (uint2 *)(p.out + (size_t)blockIdx.x * p.hidden);
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < VECTORS; i++, at += blockDim.x)
        x[i] = at < p.hidden / 4 ? residual_row[at] : float4{};
    pending.add(p, x);
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < VECTORS && at < p.hidden / 4; i++, at += blockDim.x) {
        out[at] = {to_bf16x2(x[i].x, x[i].y), to_bf16x2(x[i].z, x[i].w)};
        residual_row[at] = {UNTOUCHED_SUM, UNTOUCHED_SUM, UNTOUCHED_SUM, UNTOUCHED_SUM};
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
