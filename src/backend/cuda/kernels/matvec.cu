/* The matrix kernel for up to 8 tokens, on every GPU. A warp takes one strip of weights over a stretch of k,
 * so even a small matrix occupies every processor without a sum that crosses blocks. One kernel serves all
 * codes. */
#include "backend/cuda/kernels/matmul_tile.cuh"
#include "backend/cuda/kernels/stage.cuh"
#include "backend/cuda/kernels/strip.cuh"

constexpr int WARPS = 8;

/* The grid is (row blocks, splits of k, jobs). A block has WARPS >> col_shift strips. */
template <int RING_BYTES>
static __global__ __launch_bounds__(32 * WARPS, 3) void matvec(const Matmul p, int col_shift) {
    extern __shared__ __align__(128) uint8_t rings[];
    __shared__ float squares[MATVEC_TOKENS][WARPS];
    if (!p.release_late) release_successor();
    if (p.experts) await_inputs();
    Job job = find_job(p, blockIdx.z, MATVEC_TOKENS);
    if (job.count == 0) return;

    int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32, col_warp = warp & ((1 << col_shift) - 1);
    int strip = (blockIdx.x * WARPS + warp) >> col_shift, col_blocks = CEIL_DIV(p.k, TILE_COLS);
    int begin = col_blocks * blockIdx.y / gridDim.y,
        length = col_blocks * (blockIdx.y + 1) / gridDim.y - begin;
    int own_begin = length * col_warp >> col_shift;
    int own_end = strip * STRIP_ROWS < p.n ? length * (col_warp + 1) >> col_shift : own_begin;
    StripStream<RING_BYTES> stream;
    stream.start(rings + warp * RING_BYTES, job.weights, col_blocks, strip, begin + own_begin,
                 begin + own_end);
    const void *blank = make_blank();
    NormStager stager;
    stager.prepare(p.norm, p.k);
    prefetch_share(p.ahead);
    await_inputs();
    if (p.release_late) release_successor();

    Bf16 *x = (Bf16 *)(rings + WARPS * RING_BYTES);
    int stride = staged_stride(length);
    auto row_of = [&](int i) {
        return p.x + (size_t)(p.x_rows ? p.x_rows[job.first + i] : job.first + i) * p.x_stride + job.x_offset;
    };
    if (p.norm.weight)
        for (int i = 0; i < job.count; i++)
            stager.stage(p.norm, p.k, job.first + i, row_of(i), x + i * stride, squares[i]);
    else
        stage_rows(x, stride, job.count, begin * TILE_COLS, (begin + length) * TILE_COLS, p.k, row_of);
    __syncthreads();

    float sums[1][1][4] = {}, (&sum)[4] = sums[0][0];
    stream.template finish<MATVEC_TOKENS>(x + own_begin * TILE_COLS, stride, job.count, blank, sum);
    if (col_shift) {
        __syncwarp();
        ((float4 *)(rings + warp * RING_BYTES))[lane] = {sum[0], sum[1], sum[2], sum[3]};
        __syncthreads();
        if (col_warp) return;
#pragma unroll
        for (int i = 1; i < WARPS; i++) {
            float4 part = i >> col_shift ? float4{} : ((float4 *)(rings + (warp + i) * RING_BYTES))[lane];
            sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
        }
    }
    if (p.norm.weight) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float factor = stager.factor(p.norm, p.k, squares[min(lane % 4 * 2 + i, job.count - 1)]);
            sum[i] *= factor, sum[i + 2] *= factor;
        }
    }
    int slot = blockIdx.z * (gridDim.x * WARPS >> col_shift) + strip;
    if (gridDim.y > 1 && !join_at_last(p.split, slot, job.count, sums)) return;
    write_strip(p, job, strip, sums[0]);
}

int matvec_tilings(Tiling *list, int count) {
    for (int rows = STRIP_ROWS; rows <= WARPS * STRIP_ROWS; rows *= 2)
        for (int variant = 0; variant < 2; variant++)
            list[count++] = {FAMILY_MATVEC, MATVEC_TOKENS, rows, variant, 1};
    return count;
}

void launch_matvec(const Gpu *gpu, const Matmul *p, Tiling tiling) {
    int ring = tiling.variant ? MATVEC_DEEP_RING : MATVEC_RING, col_blocks = CEIL_DIV(p->k, TILE_COLS);
    int tokens = MIN(MATVEC_TOKENS, p->experts ? p->run_rows : p->m);
    int most_blocks = (MATVEC_SHARED_BYTES - WARPS * ring - 16 * tokens) / (2 * TILE_COLS * tokens);
    dim3 grid(CEIL_DIV(p->n, tiling.rows), 1, count_jobs(p, MATVEC_TOKENS));
    int room = SPLIT_FLOATS / ((size_t)grid.x * grid.z * tiling.rows * MATVEC_TOKENS);
    grid.y = MAX(CEIL_DIV(col_blocks, most_blocks), MIN(MIN(tiling.splits, room), col_blocks));
    CHECK(grid.y == 1 || (!p->norm.weight && (int)grid.y <= room));
    int bytes = WARPS * ring + tokens * staged_stride(CEIL_DIV(col_blocks, grid.y)) * sizeof(Bf16);
    launch(gpu, tiling.variant ? matvec<MATVEC_DEEP_RING> : matvec<MATVEC_RING>, grid, 32 * WARPS, bytes, *p,
           __builtin_ctz(WARPS * STRIP_ROWS / tiling.rows));
}
