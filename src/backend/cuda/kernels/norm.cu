#include "backend/cuda/kernels/device.cuh"
#include "backend/cuda/kernels/norm.h"

template <int PARTS> DEVICE void pay_experts(const NormRows &p, int row, float4 (&x)[PARTS]) {
#pragma unroll 4
    for (int j = 0; j < p.owed.top_k; j++) {
        float weight = p.owed.places ? p.owed.weights[row * p.owed.top_k + j] : 1;
        int place = p.owed.places ? p.owed.places[row * p.owed.top_k + j] : j * p.count + row;
        const uint2 *values = (const uint2 *)(p.owed.values + (size_t)place * p.hidden);
#pragma unroll
        for (int i = 0; i < PARTS; i++) {
            int at = threadIdx.x + i * blockDim.x;
            uint2 value = at < p.hidden / 4 && place >= 0 ? values[at] : uint2{};
            x[i].x += weight * low_half(value.x), x[i].y += weight * high_half(value.x);
            x[i].z += weight * low_half(value.y), x[i].w += weight * high_half(value.y);
        }
    }
}

/* A block for each row, which stays in registers: PARTS times four values a thread. */
template <int PARTS> static __global__ __launch_bounds__(1024) void norm_rows(const NormRows p) {
    release_successor();
    float4 x[PARTS], weight[PARTS];
    bool real[PARTS];
#pragma unroll
    for (int i = 0; i < PARTS; i++) {
        real[i] = threadIdx.x + i * blockDim.x < p.hidden / 4;
        if (real[i] && p.norm.kind != NORM_NONE)
            weight[i] = ((const float4 *)p.norm.weight)[threadIdx.x + i * blockDim.x];
    }
    await_inputs();
    int row = p.rows ? p.rows[blockIdx.x] : blockIdx.x;
    float4 *stream = (float4 *)(p.x + (size_t)row * (p.stride ? p.stride : p.hidden)) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < PARTS; i++) x[i] = real[i] ? stream[i * blockDim.x] : float4{};
    if (p.owed.values) {
        pay_experts(p, row, x);
#pragma unroll
        for (int i = 0; i < PARTS; i++)
            if (real[i]) stream[i * blockDim.x] = x[i];
    }
    if (p.norm.kind == NORM_NONE) return;

    float mean = 0, squares = 0;
    if (p.norm.kind == NORM_LAYER) {
#pragma unroll
        for (int i = 0; i < PARTS; i++) mean += x[i].x + x[i].y + x[i].z + x[i].w;
        mean = block_sum(mean) / p.hidden;
    }
#pragma unroll
    for (int i = 0; i < PARTS; i++) {
        x[i] = {x[i].x - mean, x[i].y - mean, x[i].z - mean, x[i].w - mean};
        if (real[i]) squares += x[i].x * x[i].x + x[i].y * x[i].y + x[i].z * x[i].z + x[i].w * x[i].w;
    }
    float factor = rsqrtf(block_sum(squares) / p.hidden + p.norm.eps);
    uint2 *out = (uint2 *)(p.out + (size_t)blockIdx.x * p.hidden) + threadIdx.x;
#pragma unroll
    for (int i = 0; i < PARTS; i++)
        if (real[i])
            out[i * blockDim.x] = {narrow_pair(x[i].x * factor * weight[i].x, x[i].y * factor * weight[i].y),
                                   narrow_pair(x[i].z * factor * weight[i].z, x[i].w * factor * weight[i].w)};
}

void launch_norm(const Gpu *gpu, const NormRows *p) {
    int parts = p->hidden <= 4096 ? 2 : 4, threads = ROUND_UP(CEIL_DIV(p->hidden / 4, parts), 32);
    launch(gpu, parts == 2 ? norm_rows<2> : norm_rows<4>, p->count, threads, 0, *p);
}

/* A block for each row. */
static __global__ __launch_bounds__(1024) void take_terms(const NormRows p) {
    constexpr int PARTS = MAX_HIDDEN / 4 / 1024;
    enter_kernel();
    float4 x[PARTS], *terms = (float4 *)(p.x + (size_t)blockIdx.x * p.hidden);
    uint2 *out = (uint2 *)(p.out + (size_t)blockIdx.x * p.hidden);
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < PARTS; i++, at += blockDim.x)
        x[i] = at < p.hidden / 4 ? terms[at] : float4{};
    pay_experts(p, blockIdx.x, x);
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < PARTS && at < p.hidden / 4; i++, at += blockDim.x)
        out[at] = {narrow_pair(x[i].x, x[i].y), narrow_pair(x[i].z, x[i].w)}, terms[at] = {};
}

void launch_take_terms(const Gpu *gpu, const NormRows *p) {
    launch(gpu, take_terms, p->count, MIN(1024, ROUND_UP(p->hidden / 4, 32)), 0, *p);
}

/* The grid is (rows of a run, runs, stretches of columns). */
static __global__ void reorder(const Matmul p, const int32_t *const *orders, Bf16 *out) {
    enter_kernel();
    ExpertRun run = p.experts ? p.runs[blockIdx.y] : ExpertRun{0, 0, p.m};
    if (blockIdx.x >= run.count) return;
    int row = run.first + blockIdx.x, col = (blockIdx.z * blockDim.x + threadIdx.x) * 4;
    if (col >= p.k) return;
    const Bf16 *x = p.x + (size_t)(p.x_rows ? p.x_rows[row] : row) * p.x_stride;
    const int32_t *order = orders[run.expert];
    int4 from = order ? *(const int4 *)(order + col) : int4{col, col + 1, col + 2, col + 3};
    *(ushort4 *)(out + (size_t)row * p.k + col) = {x[from.x], x[from.y], x[from.z], x[from.w]};
}

void launch_reorder(const Gpu *gpu, const Matmul *p, const int32_t *const *orders, Bf16 *out) {
    dim3 grid(p->experts ? p->run_rows : p->m, p->experts ? p->run_count : 1, CEIL_DIV(p->k, 1024));
    launch(gpu, reorder, grid, 256, 0, *p, orders, out);
}

static __global__ void pick_rows(const uint4 *__restrict__ x, int vectors, const int32_t *rows,
                                 const int32_t *order, uint4 *__restrict__ out) {
    enter_kernel();
    int row = order ? __ldcg(order + blockIdx.x) : blockIdx.x;
    if (row < 0) return;
    const uint4 *from = x + (size_t)__ldcg(rows + row) * vectors;
#pragma unroll 4
    for (int i = threadIdx.x; i < vectors; i += blockDim.x) out[(size_t)row * vectors + i] = __ldcg(from + i);
}

void launch_pick_rows(const Gpu *gpu, const void *x, size_t row_bytes, const int32_t *rows,
                      const int32_t *order, int count, void *out) {
    launch(gpu, pick_rows, count, 64, 0, (const uint4 *)x, (int)(row_bytes / 16), rows, order, (uint4 *)out);
}
