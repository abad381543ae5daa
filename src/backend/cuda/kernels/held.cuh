/* The matrix kernel for small matrices and a few tokens, on every GPU. Its time is that of the instructions
 * between the wait and the write, so all else comes before: a warp decodes its two tiles of a strip into
 * registers, and afterwards only fetches its own columns of x and multiplies. */
#pragma once

#include <type_traits>

#include "backend/cuda/kernels/matmul_tile.cuh"

constexpr int HELD_STEPS = HELD_COLS / 16;

/* A team of warps shares a strip. Blocks count through their strips, and then jobs. */
struct HeldGrid {
    int team, warps, row_blocks, blocks;

    HeldGrid(const Matmul *p, int tokens) : team(CEIL_DIV(p->k, HELD_COLS)) {
        CHECK(team <= HELD_TEAM && !p->experts);
        int strips = MAX(1, TILE_STRIPS / team);
        warps = team * strips, row_blocks = CEIL_DIV(p->n, strips * STRIP_ROWS);
        blocks = row_blocks * count_jobs(p, tokens);
    }
};

/* One warp's shared memory: first its columns of x, whose padding spreads ldmatrix over the banks. */
template <int TOKENS> union __align__(16) HeldSpace {
    Bf16 x[TOKENS][HELD_COLS + 8];
    struct {
        float4 sums[32];
        float squares[4];
    };
};

/* Past the matrix's last tile it repeats that one, for columns in which x is zero. */
template <CodeType CODE>
DEVICE void hold_weights(const Packed &weights, int strip, int first_block, int col_blocks,
                         uint32_t (&a)[HELD_STEPS][4]) {
    using L = Layout<CODE>;
    constexpr int HALVES = HELD_STEPS / 4, SPANS = L::SPANS / 2;
    int lane = threadIdx.x % 32;
    Codes<CODE> codes[HALVES];
    Scales<CODE> scales[HALVES][SPANS];
    ScalePlaces<CODE, L::SPANS> places(weights, strip % TILE_STRIPS * 8 + lane / 4, 0);
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
        size_t index =
            (size_t)(strip / TILE_STRIPS) * col_blocks + min(first_block + half / 2, col_blocks - 1);
        const uint8_t *tile = weights.tiles + index * weights.tile_bytes;
        codes[half].template load<true>(tile + (strip % TILE_STRIPS * 2 + half % 2) * L::STRIP_BYTES / 2 +
                                        lane * 16);
#pragma unroll
        for (int i = 0; i < SPANS; i++)
            scales[half][i] = places.load(tile + L::CODE_BYTES, half % 2 * SPANS + i);
    }
#pragma unroll
    for (int step = 0; step < HELD_STEPS; step++)
        codes[step / 4].decode(step % 4, scales[step / 4][step % 4 / L::SPAN_STEPS], a[step]);
}

/* A lane's 8 columns of each token. With a norm they are weighted, and its factor is left for the results. */
template <int TOKENS, bool NORM> struct HeldInput {
    const uint4 *rows[TOKENS];
    float4 weight[2];
    bool real;

    __device__ __forceinline__ HeldInput(const Matmul &p, const Job &job, int col) : real(col < p.k) {
#pragma unroll
        for (int i = 0; i < TOKENS; i++) {
            size_t row = job.first + min(i, job.count - 1);
            rows[i] = NORM ? (const uint4 *)(p.norm.x + row * p.norm.stride + col)
                           : (const uint4 *)(p.x + row * p.x_stride + job.x_offset + col);
            asm volatile("" : "+l"(rows[i]));
        }
#pragma unroll
        for (int i = 0; i < 2; i++)
            weight[i] = NORM && real ? ((const float4 *)(p.norm.weight + col))[i] : float4{};
    }

    __device__ __forceinline__ void stage(HeldSpace<TOKENS> &space, float (&squares)[TOKENS]) const {
        uint4 got[TOKENS][1 + NORM];
#pragma unroll
        for (int i = 0; i < TOKENS * (1 + NORM); i++)
            got[i % TOKENS][i / TOKENS] = real ? __ldcg(rows[i % TOKENS] + i / TOKENS) : uint4{};
#pragma unroll
        for (int i = 0; i < TOKENS; i++) {
            uint4 values = got[i][0];
            if constexpr (NORM) {
                float4 u = *(float4 *)&got[i][0], v = *(float4 *)&got[i][1];
                values = {narrow_pair(u.x * weight[0].x, u.y * weight[0].y),
                          narrow_pair(u.z * weight[0].z, u.w * weight[0].w),
                          narrow_pair(v.x * weight[1].x, v.y * weight[1].y),
                          narrow_pair(v.z * weight[1].z, v.w * weight[1].w)};
                squares[i] = (u.x * u.x + u.y * u.y + u.z * u.z + u.w * u.w) +
                             (v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w);
            }
            ((uint4 *)space.x[i])[threadIdx.x % 32] = values;
        }
    }
};

/* The team's first warp adds the others' sums to its own, and applies the norm's factors. */
template <int TOKENS, bool NORM>
DEVICE void join_team(const Matmul &p, const HeldSpace<TOKENS> *spaces, int team, float (&sum)[4]) {
    int lane = threadIdx.x % 32;
    float2 squares = NORM ? ((const float2 *)spaces->squares)[lane % 2] : float2{};
#pragma unroll
    for (int i = 1; i < HELD_TEAM; i++) {
        float4 part = i < team ? spaces[i].sums[lane] : float4{};
        float2 more = NORM && i < team ? ((const float2 *)spaces[i].squares)[lane % 2] : float2{};
        sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
        squares.x += more.x, squares.y += more.y;
    }
#pragma unroll
    for (int i = 0; NORM && i < 4; i++)
        sum[i] *= rsqrtf((i % 2 ? squares.y : squares.x) * reciprocal(p.k) + p.norm.eps);
}

template <int TOKENS, bool NORM> DEVICE void multiply_held(const Matmul &p, const HeldGrid &grid, int block) {
    extern __shared__ __align__(128) uint8_t spaces[];
    if (!p.release_late) release_successor();
    int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32, member = warp % grid.team;
    int strip = (block % grid.row_blocks * grid.warps + warp) / grid.team;
    Job job = find_job(p, block / grid.row_blocks, TOKENS);
    HeldSpace<TOKENS> *space = (HeldSpace<TOKENS> *)spaces + warp;
    HeldInput<TOKENS, NORM> input(p, job, member * HELD_COLS + 8 * lane);
    uint32_t a[HELD_STEPS][4], own_x = shared_address(&space->x[min(lane % 8, TOKENS - 1)][lane / 8 * 8]);
    with_code(job.weights.code, [&](auto code) {
        hold_weights<code.VALUE>(job.weights, strip, member * HELD_COLS / TILE_COLS, CEIL_DIV(p.k, TILE_COLS),
                                 a);
    });
#pragma unroll
    for (int i = 0; i < 4 * HELD_STEPS; i++) asm volatile("" : "+r"(a[i / 4][i % 4]));
    await_inputs();
    release_successor();

    float squares[TOKENS], chains[4][4] = {}, sums[1][4];
    input.stage(*space, squares);
    __syncwarp();
#pragma unroll
    for (int step = 0; step < HELD_STEPS; step += 2) {
        uint32_t b[4];
        load_matrices(b, own_x + 32 * step);
        mma(chains[step % 4], a[step], b[0], b[1]), mma(chains[step % 4 + 1], a[step + 1], b[2], b[3]);
    }
#pragma unroll
    for (int i = 0; i < 4; i++) sums[0][i] = (chains[0][i] + chains[1][i]) + (chains[2][i] + chains[3][i]);
    if (NORM || grid.team > 1) {
        __syncwarp();
        space->sums[lane] = {sums[0][0], sums[0][1], sums[0][2], sums[0][3]};
#pragma unroll
        for (int i = 0; NORM && i < TOKENS; i++) {
            float total = warp_reduce(squares[i], Add());
            if (lane == 0) space->squares[i] = total;
        }
        __syncthreads();
        if (member) return;
        join_team<TOKENS, NORM>(p, space, grid.team, sums[0]);
    }
    if (TOKENS == 1) sums[0][1] = sums[0][3] = 0; /* spares their arithmetic */
    write_strip(p, job, strip, sums);
}

/* Calls f with a value whose ::value is a TOKENS that suits m rows. */
template <typename F> static void with_held_tokens(int m, F f) {
    if (m == 1) return f(std::integral_constant<int, 1>());
    if (m == 2) return f(std::integral_constant<int, 2>());
    if (m <= HELD_NORMED_TOKENS) return f(std::integral_constant<int, HELD_NORMED_TOKENS>());
    return f(std::integral_constant<int, HELD_TOKENS>());
}
