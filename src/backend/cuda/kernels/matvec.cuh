/* The matrix kernel for up to 8 tokens, on every GPU. A warp takes one strip of weights over a stretch of k,
 * so even a small matrix occupies every processor without a sum that crosses blocks. One kernel serves all
 * codes. */
#pragma once

#include "backend/cuda/kernels/matmul_tile.cuh"
#include "backend/cuda/kernels/strip.cuh"

constexpr int MATVEC_WARPS = 8;

/* Blocks count through row blocks, then splits of k, then jobs. 1 << col_shift warps share a strip. */
struct MatvecGrid {
    int rows, row_blocks, splits, blocks, first_wave, per_split, col_shift, shared_bytes;
    uint64_t per_row_block, per_splits; /* 2^32 over those, rounded up: a division would cost far more */

    MatvecGrid(const Gpu *gpu, const Matmul *p, Tiling tiling)
        : rows(tiling.rows), first_wave(3 * gpu->processors) {
        int ring = tiling.variant ? MATVEC_DEEP_RING : MATVEC_RING, jobs = count_jobs(p, MATVEC_TOKENS);
        int tokens = MIN(MATVEC_TOKENS, p->experts ? p->run_rows : p->m),
            col_blocks = CEIL_DIV(p->k, TILE_COLS);
        int most_blocks =
            (MATVEC_SHARED_BYTES - MATVEC_WARPS * ring - 16 * tokens) / (2 * TILE_COLS * tokens);
        row_blocks = CEIL_DIV(p->n, tiling.rows);
        int room = SPLIT_FLOATS / ((size_t)row_blocks * jobs * tiling.rows * MATVEC_TOKENS);
        per_split = MIN(most_blocks, CEIL_DIV(col_blocks, MAX(1, MIN(tiling.splits, room))));
        splits = CEIL_DIV(col_blocks, per_split), blocks = row_blocks * splits * jobs;
        CHECK(splits == 1 || (!p->norm.weight && splits <= room));
        CHECK((uint64_t)blocks * row_blocks < 1ULL << 32);
        col_shift = __builtin_ctz(MATVEC_WARPS * STRIP_ROWS / tiling.rows);
        shared_bytes = MATVEC_WARPS * ring + tokens * staged_stride(per_split) * sizeof(Bf16);
        per_row_block = CEIL_DIV(1ULL << 32, row_blocks), per_splits = CEIL_DIV(1ULL << 32, splits);
    }
};

template <int RING_BYTES>
DEVICE void multiply_block(const Matmul &p, const MatvecGrid &grid, unsigned block) {
    extern __shared__ __align__(128) uint8_t rings[];
    __shared__ Squares squares;
    int rest = block * grid.per_row_block >> 32, job_index = rest * grid.per_splits >> 32;
    int row_block = block - rest * grid.row_blocks, split = rest - job_index * grid.splits;
    if (!p.release_late) release_successor();
    if (p.likely_experts && block < grid.first_wave && threadIdx.x * TILE_ROWS < grid.rows)
        prefetch_expert(p, job_index, row_block * grid.rows / TILE_ROWS + threadIdx.x, 0);
    await_runs(p);
    Job job = find_job(p, job_index, MATVEC_TOKENS);
    if (job.count == 0) return await_inputs();

    int col_shift = grid.col_shift, warp = uniform(threadIdx.x / 32),
        col_warp = warp & ((1 << col_shift) - 1);
    int strip = (row_block * MATVEC_WARPS + warp) >> col_shift, col_blocks = CEIL_DIV(p.k, TILE_COLS);
    int begin = split * grid.per_split, length = min(grid.per_split, col_blocks - begin);
    int own_begin = length * col_warp >> col_shift;
    int own_end = strip * STRIP_ROWS < p.n ? length * (col_warp + 1) >> col_shift : own_begin;
    StripStream<RING_BYTES> stream;
    stream.start(rings + warp * RING_BYTES, job.weights, col_blocks, strip, begin + own_begin,
                 begin + own_end);
    const void *blank = make_blank();

    Bf16 *x = (Bf16 *)(rings + MATVEC_WARPS * RING_BYTES);
    int stride = staged_stride(length);
    auto row_of = [&](int i) {
        return p.x + (size_t)(p.x_rows ? p.x_rows[job.first + i] : job.first + i) * p.x_stride + job.x_offset;
    };
    auto wait = [] { await_inputs(), release_successor(); };
    if (p.norm.weight)
        stage_normed(x, stride, job.first, job.count, p.k, p.norm, &squares, wait);
    else
        stage_rows(x, stride, job.count, begin * TILE_COLS, (begin + length) * TILE_COLS, p.k, row_of, wait);
    __syncthreads();

    float sums[1][1][4] = {}, (&sum)[4] = sums[0][0];
    stream.template finish<MATVEC_TOKENS>(x + own_begin * TILE_COLS, stride, job.count, blank, sum);
    float2 factors = p.norm.weight && !col_warp ? squares.factors(p.norm, job.count, p.k) : float2{1, 1};
    if (col_shift) {
        float4 *parts = (float4 *)(rings + warp * RING_BYTES) + threadIdx.x % 32;
        __syncwarp();
        *parts = {sum[0], sum[1], sum[2], sum[3]};
        __syncthreads();
        if (col_warp) return;
        sum[0] = sum[1] = sum[2] = sum[3] = 0;
#pragma unroll 2
        for (int i = 0; i < 1 << col_shift; i += 2, parts += 2 * RING_BYTES / 16) {
            float4 a = parts[0], b = parts[RING_BYTES / 16];
            sum[0] += a.x + b.x, sum[1] += a.y + b.y, sum[2] += a.z + b.z, sum[3] += a.w + b.w;
        }
    }
    sum[0] *= factors.x, sum[1] *= factors.y, sum[2] *= factors.x, sum[3] *= factors.y;
    int slot = job_index * (grid.row_blocks * MATVEC_WARPS >> col_shift) + strip;
    if (grid.splits > 1 && !join_at_last(p.split, slot, split, grid.splits, job.count, sums)) return;
    write_strip(p, job, strip, sums[0]);
}
