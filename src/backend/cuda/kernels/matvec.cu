/* The matrix kernel for up to 8 tokens, on every GPU. A warp takes one strip of weights over a stretch of k,
 * so even a small matrix occupies every processor without a sum that crosses blocks. One kernel serves all
 * codes. */

#include "backend/cuda/kernels/matmul_tile.cuh"
#include "backend/cuda/kernels/strip.cuh"

constexpr int WARPS = 8;

/* The grid is (row blocks, splits of k, jobs). 1 << col_shift warps share a strip. */
template <int RING_BYTES>
static __global__ __launch_bounds__(32 * WARPS, 3) void matvec(const Matmul p, int col_shift, int per_split) {
    extern __shared__ __align__(128) uint8_t rings[];
    __shared__ Squares squares;
    if (!p.release_late) release_successor();
    await_runs(p);
    Job job = find_job(p, blockIdx.z, MATVEC_TOKENS);
    if (job.count == 0) return await_inputs();

    int warp = uniform(threadIdx.x / 32), col_warp = warp & ((1 << col_shift) - 1);
    int strip = (blockIdx.x * WARPS + warp) >> col_shift, col_blocks = CEIL_DIV(p.k, TILE_COLS);
    int begin = blockIdx.y * per_split, length = min(per_split, col_blocks - begin);
    int own_begin = length * col_warp >> col_shift;
    int own_end = strip * STRIP_ROWS < p.n ? length * (col_warp + 1) >> col_shift : own_begin;
    StripStream<RING_BYTES> stream;
    stream.start(rings + warp * RING_BYTES, job.weights, col_blocks, strip, begin + own_begin,
                 begin + own_end);
    const void *blank = make_blank();

    Bf16 *x = (Bf16 *)(rings + WARPS * RING_BYTES);
    int stride = staged_stride(length);
    if (p.norm.weight)
        stage_normed(x, stride, job.first, job.count, p.k, p.norm, p.release_late, &squares);
    else
        stage_rows(x, stride, job.count, begin * TILE_COLS, (begin + length) * TILE_COLS, p.k, p.release_late,
                   [&](int i) {
                       return p.x +
                              (size_t)(p.x_rows ? p.x_rows[job.first + i] : job.first + i) * p.x_stride +
                              job.x_offset;
                   });
    __syncthreads();

    float sums[1][1][4] = {}, (&sum)[4] = sums[0][0];
    stream.template finish<MATVEC_TOKENS>(x + own_begin * TILE_COLS, stride, job.count, blank, sum);
    float2 factors = p.norm.weight && !col_warp ? squares.factors(p.norm, p.k) : float2{1, 1};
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
    int slot = blockIdx.z * (gridDim.x * WARPS >> col_shift) + strip;
    if (gridDim.y > 1 && !join_at_last(p.split, slot, job.count, sums)) return;
    write_strip(p, job, strip, sums[0]);
}

int matvec_tilings(Tiling *list, int count) {
    for (int rows = STRIP_ROWS; rows <= 8 * STRIP_ROWS; rows *= 2)
        for (int variant = 0; variant < 2; variant++)
            list[count++] = {FAMILY_MATVEC, MATVEC_TOKENS, rows, variant, 1};
    return count;
}

void launch_matvec(const Gpu *gpu, const Matmul *p, Tiling tiling) {
    int ring = tiling.variant ? MATVEC_DEEP_RING : MATVEC_RING;
    int tokens = MIN(MATVEC_TOKENS, p->experts ? p->run_rows : p->m), col_blocks = CEIL_DIV(p->k, TILE_COLS);
    int most_blocks = (MATVEC_SHARED_BYTES - WARPS * ring - 16 * tokens) / (2 * TILE_COLS * tokens);
    dim3 grid(CEIL_DIV(p->n, tiling.rows), 1, count_jobs(p, MATVEC_TOKENS));
    int room = SPLIT_FLOATS / ((size_t)grid.x * grid.z * tiling.rows * MATVEC_TOKENS);
    int per_split = MIN(most_blocks, CEIL_DIV(col_blocks, MAX(1, MIN(tiling.splits, room))));
    grid.y = CEIL_DIV(col_blocks, per_split);
    CHECK(grid.y == 1 || (!p->norm.weight && (int)grid.y <= room));
    int bytes = WARPS * ring + tokens * staged_stride(per_split) * sizeof(Bf16);
    launch(gpu, tiling.variant ? matvec<MATVEC_DEEP_RING> : matvec<MATVEC_RING>, grid, 32 * WARPS, bytes, *p,
           __builtin_ctz(WARPS * STRIP_ROWS / tiling.rows), per_split);
}
