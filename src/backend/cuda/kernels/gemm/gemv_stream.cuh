/* The streaming GEMV, for up to 8 tokens, on every GPU. A warp takes one strip of weights, or several short
 * ones, over a range of k, so even a small matrix occupies every SM without split-K across blocks. One kernel
 * serves all codes.
 *
 * Before the PDL wait it reads weights, those of the norm, and the runs and x_rows if Gemm.runs_ready. */
#pragma once

#include "backend/cuda/kernels/gemm/epilogue.cuh"
#include "backend/cuda/kernels/gemm/split_k.cuh"
#include "backend/cuda/kernels/gemm/strip.cuh"

/* If MANY, each warp goes through several strips. */
template <int RING_BYTES, bool MANY = false>
DEVICE void stream_gemv_block(const Gemm &p, const StreamGemvGrid &grid, unsigned block) {
    extern __shared__ __align__(128) uint8_t rings[];
    __shared__ SumsOfSquares squares;

    /* Find the block's row block, split and token tile. */
    int rest = (block * grid.row_blocks_reciprocal) >> 32;
    int token_tile_index = (rest * grid.splits_reciprocal) >> 32;
    int row_block = block - rest * grid.row_blocks;
    int split = rest - token_tile_index * grid.splits;
    if (!p.late_trigger) pdl_launch_dependents();
    if (p.likely_experts && block < grid.first_wave && threadIdx.x * TILE_ROWS < grid.rows)
        prefetch_expert(p, token_tile_index, row_block * grid.rows / TILE_ROWS + threadIdx.x, 0);
    wait_for_runs(p);
    TokenTile token_tile = find_token_tile(p, token_tile_index, GEMV_TOKENS);
    if (token_tile.count == 0) return pdl_wait();

    /* Prologue: each warp fills its ring from its strip, and its share of the split's column blocks. */
    int col_shift = MANY ? 0 : grid.col_shift;
    int warp = warp_uniform(threadIdx.x / 32);
    int col_warp = warp & ((1 << col_shift) - 1);
    int strips = MANY ? grid.rows / STREAM_GEMV_ROWS : 1;
    int strip = ((row_block * STREAM_GEMV_WARPS + warp) >> col_shift) * strips;
    if (MANY) strips = max(0, min(strips, CEIL_DIV(p.n, STRIP_ROWS) - strip));
    int col_blocks = CEIL_DIV(p.k, TILE_COLS);
    int begin = split * grid.split_col_blocks;
    int length = min(grid.split_col_blocks, col_blocks - begin);
    int own_begin = (length * col_warp) >> col_shift;
    int own_end = strip * STRIP_ROWS < p.n ? (length * (col_warp + 1)) >> col_shift : own_begin;
    StripStream<RING_BYTES, MANY> stream;
    stream.start(rings + warp * RING_BYTES, token_tile.weights, col_blocks, strip, begin + own_begin,
                 begin + own_end, strips);
    const void *zero_row = make_zeros();

    /* The PDL wait, and then x goes to shared memory. */
    Bf16 *x = (Bf16 *)(rings + STREAM_GEMV_WARPS * RING_BYTES);
    int stride = staged_stride(length);
    auto row_of = [&](int i) {
        return p.x + (size_t)(p.x_rows ? p.x_rows[token_tile.first + i] : token_tile.first + i) * p.x_stride +
               token_tile.x_offset;
    };
    auto wait = [] {
        pdl_wait();
        pdl_launch_dependents(); /* for late_trigger; a second trigger does nothing */
    };
    if (!MANY && p.norm.weight)
        stage_normed(x, stride, token_tile.first, token_tile.count, p.k, p.norm, &squares, wait);
    else
        stage_rows(x, stride, token_tile.count, begin * TILE_COLS, (begin + length) * TILE_COLS, p.k, row_of,
                   wait);
    __syncthreads(); /* x, its sums of squares and the zeros are written */

    /* Main loop. */
    if constexpr (MANY) {
#pragma unroll 1
        for (int i = 0; i < strips; i++) {
            float sums[1][4] = {};
            stream.template multiply_next<GEMV_TOKENS>(x, stride, token_tile.count, zero_row, sums[0]);
            epilogue(p, token_tile, strip + i, sums);
        }
        return;
    }
    float acc[1][1][4] = {};
    float(&sum)[4] = acc[0][0];
    stream.template multiply_next<GEMV_TOKENS>(x + own_begin * TILE_COLS, stride, token_tile.count, zero_row,
                                               sum);
    float2 factors =
        p.norm.weight && !col_warp ? squares.factors(p.norm, token_tile.count, p.k) : float2{1, 1};

    /* The first of a strip's warps adds up their partial sums, which each leaves in its own ring. */
    if (col_shift) {
        float4 *partials = (float4 *)(rings + warp * RING_BYTES) + threadIdx.x % 32;
        __syncwarp(); /* no lane still reads the ring */
        *partials = {sum[0], sum[1], sum[2], sum[3]};
        __syncthreads(); /* all partial sums are written */
        if (col_warp) return;
        sum[0] = sum[1] = sum[2] = sum[3] = 0;
#pragma unroll 2
        for (int i = 0; i < (1 << col_shift); i += 2, partials += 2 * RING_BYTES / 16) {
            float4 a = partials[0];
            float4 b = partials[RING_BYTES / 16];
            sum[0] += a.x + b.x;
            sum[1] += a.y + b.y;
            sum[2] += a.z + b.z;
            sum[3] += a.w + b.w;
        }
    }

    /* The norm's factors, the split-K fix-up, and the epilogue. */
    sum[0] *= factors.x;
    sum[1] *= factors.y;
    sum[2] *= factors.x;
    sum[3] *= factors.y;
    int output =
        grid.first_output + token_tile_index * ((grid.row_blocks * STREAM_GEMV_WARPS) >> col_shift) + strip;
    if (grid.splits > 1 && !reduce_split_k(p, output, split, grid.splits, token_tile.count, acc)) return;
    epilogue(p, token_tile, strip, acc[0]);
}
