/* What both families of matrix kernels do around their main loop: find the block's work, join split sums,
 * and write the results. */
#pragma once

#include "backend/cuda/kernels/decode.cuh"
#include "backend/cuda/kernels/matmul.h"

/* One run of tokens with its matrix. */
struct Job {
    Packed weights;
    int first, count; /* rows of x and y */
    int x_offset, y_offset;
};

/* With experts, this reads what the router wrote, and so must follow await_inputs. */
DEVICE Job find_job(const Matmul &p, int index, int tokens) {
    if (p.experts) {
        ExpertRun run = p.runs[index];
        Packed weights = p.experts[run.expert];
        return {weights, run.first, weights.code == p.weights.code ? run.count : 0, 0, 0};
    }
    int head = 0;
    Packed weights = p.weights;
    if (p.heads) {
        head = index % p.heads, index /= p.heads;
        weights.tiles +=
            (size_t)head * CEIL_DIV(p.n, TILE_ROWS) * CEIL_DIV(p.k, TILE_COLS) * weights.tile_bytes;
    }
    return {weights, index * tokens, min(tokens, p.m - index * tokens), head * p.x_head_step,
            head * p.y_head_step};
}

static inline int count_jobs(const Matmul *p, int tokens) {
    return p->experts ? p->run_count : CEIL_DIV(p->m, tokens) * MAX(p->heads, 1);
}

DEVICE float silu(float value) { return __fdividef(value, 1 + __expf(-value)); }

/* A lane's results for the matrix rows `row` and `row + 1`, over TILES tiles of 8 tokens. */
template <Output OUTPUT, int TILES>
DEVICE void write_strip_as(const Matmul &p, const Job &job, int row, const float (&sums)[TILES][4]) {
    float2 bias = p.bias ? *(const float2 *)(p.bias + row) : float2{0, 0};
    int first = threadIdx.x % 4 * 2;
    size_t start =
        (size_t)(job.first + first) * p.y_stride + job.y_offset + (OUTPUT == OUT_GLU ? row / 2 : row);
    constexpr int BATCH = MIN(2 * TILES, 8); /* old values are fetched together, to wait for memory once */
#pragma unroll
    for (int batch = 0; batch < 2 * TILES; batch += BATCH) {
        float2 old[BATCH];
#pragma unroll
        for (int i = batch; i < batch + BATCH; i++) {
            int token = i / 2 * 8 + i % 2;
            if (OUTPUT == OUT_ADD && first + token < job.count)
                old[i - batch] = *(const float2 *)((const float *)p.y + start + token * p.y_stride);
        }
#pragma unroll
        for (int i = batch; i < batch + BATCH; i++) {
            int token = i / 2 * 8 + i % 2;
            if (first + token >= job.count) continue;
            float a = sums[i / 2][i % 2] * p.scale + bias.x, b = sums[i / 2][i % 2 + 2] * p.scale + bias.y;
            float2 *wide = (float2 *)((float *)p.y + start + token * p.y_stride);
            Bf16 *half = (Bf16 *)p.y + start + token * p.y_stride;
            if (OUTPUT == OUT_BF16) *(uint32_t *)half = narrow_pair(a, b);
            if (OUTPUT == OUT_F32) *wide = {a, b};
            if (OUTPUT == OUT_ADD) *wide = {old[i - batch].x + a, old[i - batch].y + b};
            if (OUTPUT == OUT_GLU) *half = narrow(silu(a) * b);
            if (OUTPUT == OUT_GATED) {
                uint32_t gate = *(uint32_t *)half;
                *(uint32_t *)half = narrow_pair(silu(low_half(gate)) * a, silu(high_half(gate)) * b);
            }
        }
    }
}

template <int TILES>
DEVICE void write_strip(const Matmul &p, const Job &job, int strip, const float (&sums)[TILES][4]) {
    int row = strip * STRIP_ROWS + threadIdx.x % 32 / 4 * 2;
    if (row >= p.n) return;
    switch (p.output) {
    case OUT_BF16: return write_strip_as<OUT_BF16>(p, job, row, sums);
    case OUT_F32: return write_strip_as<OUT_F32>(p, job, row, sums);
    case OUT_ADD: return write_strip_as<OUT_ADD>(p, job, row, sums);
    case OUT_GLU: return write_strip_as<OUT_GLU>(p, job, row, sums);
    case OUT_GATED: return write_strip_as<OUT_GATED>(p, job, row, sums);
    }
}

/* A warp leaves its sums as part first_part + split. The last of the `splits` warps to do so adds up all
 * parts, in order, and gets true. Nobody waits, so the blocks need not run at the same time. */
template <int STRIPS, int TILES>
DEVICE bool join_splits(const SplitSpace &space, int slot, int first_part, int split, int splits, int tokens,
                        float (&sums)[STRIPS][TILES][4]) {
    constexpr int COUNT = STRIPS * TILES;
    int lane = threadIdx.x % 32, first = lane % 4 * 2;
    float4 *parts = (float4 *)space.sums + (size_t)first_part * COUNT * 32 + lane;
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        float(&sum)[4] = sums[i / TILES][i % TILES];
        if (i % TILES * 8 + first < tokens)
            parts[(split * COUNT + i) * 32] = {sum[0], sum[1], sum[2], sum[3]};
        sum[0] = sum[1] = sum[2] = sum[3] = 0;
    }
    __syncwarp();
    unsigned arrived = 0;
    if (lane == 0)
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(arrived)
                     : "l"(space.counters + slot), "r"(splits - 1)
                     : "memory");
    if (__shfl_sync(ALL_LANES, arrived, 0) != splits - 1) return false;
    __syncwarp();
#pragma unroll(COUNT <= 4 ? 4 : 1)
    for (int s = 0; s < splits; s++) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float(&sum)[4] = sums[i / TILES][i % TILES];
            float4 part = i % TILES * 8 + first < tokens ? __ldcg(parts + (s * COUNT + i) * 32) : float4{};
            sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
        }
    }
    return true;
}
