/* The register GEMV, for small matrices and a few tokens, on every GPU. Its time is that of the instructions
 * between the PDL wait and the write, so all else comes before: a warp dequantizes its two tiles of a strip
 * into registers, and afterwards only fetches its own columns of x and multiplies.
 *
 * Before the PDL wait it reads only weights, and those of the norm. */
#pragma once

#include <type_traits>

#include "backend/cuda/kernels/gemm/epilogue.cuh"
#include "backend/cuda/kernels/gemm/gemv.h"
#include "backend/cuda/kernels/gemm/split_k.cuh"

constexpr int REGISTER_GEMV_STEPS = REGISTER_GEMV_COLS / 16;

/* One warp's shared memory. First it holds the warp's columns of x, whose padding spreads ldmatrix over the
 * banks, and later what the warp passes to its team. */
template <int TOKENS> union __align__(16) WarpScratch {
    Bf16 x[TOKENS][REGISTER_GEMV_COLS + 8];
    struct {
        float4 partial_sums[32];
        float squares[4];
    };
};

/* Dequantizes a warp's weights into A operands. Past the matrix's last tile it repeats that one, for columns
 * in which x is zero. */
template <CodeType CODE>
DEVICE void load_weights(const TiledMatrix &weights, int strip, int first_block, int col_blocks,
                         uint32_t (&a)[REGISTER_GEMV_STEPS][4]) {
    using L = Layout<CODE>;
    constexpr int HALVES = REGISTER_GEMV_STEPS / 4;
    constexpr int SPANS = L::SPANS / 2; /* of a half */
    int lane = threadIdx.x % 32;
    Codes<CODE> codes[HALVES];
    Scales<CODE> scales[HALVES][SPANS];
    ScaleOffsets<CODE, L::SPANS> scale_offsets(weights, strip % TILE_STRIPS * 8 + lane / 4, 0);
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
        size_t index =
            (size_t)(strip / TILE_STRIPS) * col_blocks + min(first_block + half / 2, col_blocks - 1);
        const uint8_t *tile = weights.tiles + index * weights.tile_bytes;
        codes[half].template load<true>(tile + (strip % TILE_STRIPS * 2 + half % 2) * L::STRIP_BYTES / 2 +
                                        lane * 16);
#pragma unroll
        for (int i = 0; i < SPANS; i++)
            scales[half][i] = scale_offsets.load(tile + L::CODE_BYTES, half % 2 * SPANS + i);
    }
#pragma unroll
    for (int step = 0; step < REGISTER_GEMV_STEPS; step++)
        codes[step / 4].dequantize(step % 4, scales[step / 4][step % 4 / L::SPAN_STEPS], a[step]);
}

/* A lane's 8 columns of each token. With a norm they are weighted, and its factor is left for the results. */
template <int TOKENS, bool NORM> struct LaneInput {
    const uint4 *rows[TOKENS];
    float4 weight[2];
    bool valid;

    __device__ __forceinline__ LaneInput(const Gemm &p, const TokenTile &token_tile, int col)
        : valid(col < p.k) {
#pragma unroll
        for (int i = 0; i < TOKENS; i++) {
            size_t row = token_tile.first + min(i, token_tile.count - 1);
            rows[i] = NORM ? (const uint4 *)(p.norm.x + row * p.norm.stride + col)
                           : (const uint4 *)(p.x + row * p.x_stride + token_tile.x_offset + col);
            asm volatile("" : "+l"(rows[i])); /* keeps the address arithmetic before the PDL wait */
        }
#pragma unroll
        for (int i = 0; i < 2; i++)
            weight[i] = NORM && valid ? ((const float4 *)(p.norm.weight + col))[i] : float4{};
    }

    /* After the PDL wait. All loads start before any is used. With a norm, x is FP32, and takes two for a
     * token. */
    __device__ __forceinline__ void stage(WarpScratch<TOKENS> &scratch, float (&squares)[TOKENS]) const {
        uint4 loaded[TOKENS][1 + NORM];
#pragma unroll
        for (int i = 0; i < TOKENS * (1 + NORM); i++)
            loaded[i % TOKENS][i / TOKENS] = valid ? __ldcg(rows[i % TOKENS] + i / TOKENS) : uint4{};
#pragma unroll
        for (int i = 0; i < TOKENS; i++) {
            uint4 values = loaded[i][0];
            if constexpr (NORM) {
                float4 u = *(float4 *)&loaded[i][0];
                float4 v = *(float4 *)&loaded[i][1];
                values = {to_bf16x2(u.x * weight[0].x, u.y * weight[0].y),
                          to_bf16x2(u.z * weight[0].z, u.w * weight[0].w),
                          to_bf16x2(v.x * weight[1].x, v.y * weight[1].y),
                          to_bf16x2(v.z * weight[1].z, v.w * weight[1].w)};
                squares[i] = (u.x * u.x + u.y * u.y + u.z * u.z + u.w * u.w) +
                             (v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w);
            }
            ((uint4 *)scratch.x[i])[threadIdx.x % 32] = values;
        }
    }
};

/* The team's first warp adds the others' partial sums to its own, and applies the norm's factors. */
template <int TOKENS, bool NORM>
DEVICE void reduce_team(const Gemm &p, const WarpScratch<TOKENS> *scratches, int team, float (&sum)[4]) {
    int lane = threadIdx.x % 32;
    float2 squares = NORM ? ((const float2 *)scratches->squares)[lane % 2] : float2{};
#pragma unroll
    for (int i = 1; i < REGISTER_GEMV_WARPS; i++) {
        float4 partial = i < team ? scratches[i].partial_sums[lane] : float4{};
        float2 more = NORM && i < team ? ((const float2 *)scratches[i].squares)[lane % 2] : float2{};
        sum[0] += partial.x;
        sum[1] += partial.y;
        sum[2] += partial.z;
        sum[3] += partial.w;
        squares.x += more.x;
        squares.y += more.y;
    }
#pragma unroll
    for (int i = 0; NORM && i < 4; i++)
        sum[i] *= rsqrtf((i % 2 ? squares.y : squares.x) * rcp_approx(p.k) + p.norm.eps);
}

template <int TOKENS, bool NORM, bool SPLIT_K = false>
DEVICE void register_gemv_block(const Gemm &p, const RegisterGemvGrid &grid, int block) {
    static_assert(sizeof(WarpScratch<TOKENS>) == register_gemv_warp_bytes(TOKENS));
    extern __shared__ __align__(128) uint8_t scratches[];
    if (!p.late_trigger) pdl_launch_dependents();

    /* Prologue: the addresses of x, and the weights. */
    int warp = warp_uniform(threadIdx.x / 32);
    int lane = threadIdx.x % 32;
    int member = warp % grid.team;
    int split = SPLIT_K ? block % grid.splits : 0;
    int first_col = (split * grid.team + member) * REGISTER_GEMV_COLS;
    if (SPLIT_K) block /= grid.splits;
    int strip = (block % grid.row_blocks * grid.warps + warp) / grid.team;
    TokenTile token_tile = find_token_tile(p, block / grid.row_blocks, TOKENS);
    WarpScratch<TOKENS> *scratch = (WarpScratch<TOKENS> *)scratches + warp;
    LaneInput<TOKENS, NORM> input(p, token_tile, first_col + 8 * lane);
    uint32_t a[REGISTER_GEMV_STEPS][4];
    uint32_t own_x = shared_address(&scratch->x[min(lane % 8, TOKENS - 1)][lane / 8 * 8]);
    with_code(token_tile.weights.code, [&](auto code) {
        load_weights<code.VALUE>(token_tile.weights, strip, first_col / TILE_COLS, CEIL_DIV(p.k, TILE_COLS),
                                 a);
    });
    /* Keeps the compiler from moving the dequantization behind the wait. */
#pragma unroll
    for (int i = 0; i < 4 * REGISTER_GEMV_STEPS; i++) asm volatile("" : "+r"(a[i / 4][i % 4]));
    pdl_wait();
    pdl_launch_dependents(); /* for late_trigger; a second trigger does nothing */

    /* Fetch x and multiply. Four chains of accumulators hide the mma's latency. */
    float squares[TOKENS];
    float chains[4][4] = {};
    float sums[1][1][4];
    float(&acc)[1][4] = sums[0];
    input.stage(*scratch, squares);
    __syncwarp(); /* every lane's columns are written */
#pragma unroll
    for (int step = 0; step < REGISTER_GEMV_STEPS; step += 2) {
        uint32_t b[4];
        ldmatrix(b, own_x + 32 * step);
        mma(chains[step % 4], a[step], b[0], b[1]);
        mma(chains[step % 4 + 1], a[step + 1], b[2], b[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) acc[0][i] = (chains[0][i] + chains[1][i]) + (chains[2][i] + chains[3][i]);

    /* Reduction over the team. */
    if (NORM || grid.team > 1) {
        __syncwarp(); /* no lane still reads x, which this overwrites */
        scratch->partial_sums[lane] = {acc[0][0], acc[0][1], acc[0][2], acc[0][3]};
#pragma unroll
        for (int i = 0; NORM && i < TOKENS; i++) {
            float total = warp_reduce(squares[i], Add());
            if (lane == 0) scratch->squares[i] = total;
        }
        __syncthreads(); /* the team's partial sums and squares are written */
        if (member) return;
        reduce_team<TOKENS, NORM>(p, scratch, grid.team, acc[0]);
    }

    if (SPLIT_K && !reduce_split_k(p, block, split, grid.splits, token_tile.count, sums)) return;
    if (TOKENS == 1) acc[0][1] = acc[0][3] = 0; /* spares their arithmetic */
    epilogue(p, token_tile, strip, acc);
}

/* Calls f with a value whose ::value is register_gemv_tokens(m). */
template <typename F> static void with_gemv_tokens(int m, F f) {
    with_index<4>(__builtin_ctz(register_gemv_tokens(m)),
                  [&](auto shift) { f(std::integral_constant<int, 1 << shift.value>()); });
}
