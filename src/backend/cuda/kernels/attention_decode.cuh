/* Attention for few queries, where a stage must be used up as fast as memory brings the next. Every warp
 * serves all queries, so each value leaves shared memory only once. The block deals out each of three phases
 * anew: the scores by position and dimension, the softmax by query, and the results by dimension. */
#pragma once

#include "backend/cuda/kernels/attention_tile.cuh"

template <int KEY, int VALUE, int QUERIES_, int WARPS, int POSITIONS, int STAGES>
struct DecodeShape : StageShape<KEY, VALUE, WARPS, POSITIONS, STAGES> {
    static constexpr bool DECODES = true;
    static constexpr int QUERIES = QUERIES_, QUERY_TILES = QUERIES / 8, RESULT_TILES = CEIL_DIV(QUERIES, 16);
    static constexpr int SLICES = 16 * WARPS / POSITIONS, KEY_STEPS = KEY / SLICES / 16;
    static constexpr int VALUE_TILES = VALUE / WARPS / 8;
    static constexpr int QUERY_THREADS = QUERIES <= 4 * WARPS ? 8 : 4;
    static_assert(QUERIES * QUERY_THREADS <= 32 * WARPS);

    /* With one token's queries, registers are left for a block of the kernel before or after. */
    static constexpr int REGISTERS = QUERY_THREADS == 8 ? 168 : 248;

    /* What one phase hands to the next. Rows are padded to spread them over the banks. */
    struct Board {
        float scores[SLICES][QUERIES][POSITIONS + 4];
        Bf16 weights[QUERIES][POSITIONS + 8];
        float fades[QUERIES], totals[QUERIES];
    };
    static constexpr int SHARED_BYTES = DecodeShape::RING_BYTES + sizeof(Board);
    static_assert((QUERIES - POSITIONS) * DecodeShape::ROW_BYTES <= (int)sizeof(Board::scores));
};

/* A warp's slice of all queries, as B operands: that wastes fewer columns than A would rows. */
template <typename S> struct Scorer {
    uint32_t q[S::QUERY_TILES][CEIL_DIV(S::KEY_STEPS, 2)][4];
    int slice = threadIdx.x / 32 % S::SLICES, first = threadIdx.x / 32 / S::SLICES * 16;

    /* A query's threads copy it to `stage`, or to `spare` if that is full. `from` is the thread's own. */
    __device__ __forceinline__ void load(const Attention &p, const Bf16 *from, uint32_t stage,
                                         uint32_t spare) {
        auto place = [&](int row) {
            return row < S::POSITIONS ? stage + row * S::ROW_BYTES
                                      : spare + (row - S::POSITIONS) * S::ROW_BYTES;
        };
        int row = threadIdx.x / S::QUERY_THREADS, lane = threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < S::KEY / 8; i += S::QUERY_THREADS) {
            int chunk = i % 8 + threadIdx.x % S::QUERY_THREADS, col = i / 8 * 64;
            if (row < S::QUERIES)
                copy_async(place(row) + (chunk ^ row % 8) * 16 + 2 * col, from + 8 * chunk + col,
                           8 * chunk + col < p.shape.key_dim);
        }
        commit_copies();
        await_copies<0>();
        __syncthreads();
#pragma unroll
        for (int step = 0; step < S::KEY_STEPS; step += 2) {
            int chunk = min((slice * S::KEY_STEPS + step) * 2 + lane / 8, S::KEY / 8 - 1);
#pragma unroll
            for (int tile = 0; tile < S::QUERY_TILES; tile++)
                load_matrices(q[tile][step / 2],
                              place(8 * tile) + lane % 8 * S::ROW_BYTES + (chunk ^ lane % 8) * 16);
        }
    }

    __device__ __forceinline__ void score(uint32_t stage, typename S::Board &board) const {
        int lane = threadIdx.x % 32;
        float sums[S::QUERY_TILES][4] = {};
#pragma unroll
        for (int step = 0; step < S::KEY_STEPS; step++) {
            uint32_t a[4];
            int chunk = (slice * S::KEY_STEPS + step) * 2 + lane / 16;
            load_matrices(a, stage + (first + lane % 16) * S::ROW_BYTES + (chunk ^ lane % 8) * 16);
#pragma unroll
            for (int tile = 0; tile < S::QUERY_TILES; tile++)
                mma(sums[tile], a, q[tile][step / 2][step % 2 * 2], q[tile][step / 2][step % 2 * 2 + 1]);
        }
#pragma unroll
        for (int i = 0; i < 4 * S::QUERY_TILES; i++)
            board.scores[slice][i / 4 * 8 + lane % 4 * 2 + i % 2][first + lane / 4 + i % 4 / 2 * 8] =
                sums[i / 4][i % 4];
    }
};

/* The running softmax of one query, by its threads, in powers of two. */
template <typename S> struct Weigher {
    float largest = -1e30F, total = 0; /* `total` covers only the thread's positions */

    __device__ __forceinline__ void weigh(const Attention &p, const Query &query, int first,
                                          typename S::Board &board) {
        constexpr int RUN = 4 * S::QUERY_THREADS, RUNS = S::POSITIONS / RUN;
        int index = threadIdx.x / S::QUERY_THREADS, own = threadIdx.x % S::QUERY_THREADS * 4;
        float scores[RUNS][4] = {}, top = -INFINITY, scale = p.score_scale * (float)M_LOG2E;
#pragma unroll
        for (int i = 0; i < RUNS * S::SLICES; i++) {
            float4 part = *(const float4 *)&board.scores[i / RUNS][index][i % RUNS * RUN + own];
            float(&sum)[4] = scores[i % RUNS];
            sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
        }
#pragma unroll
        for (int i = 0; i < 4 * RUNS; i++) {
            if (!query.sees(p, first + i / 4 * RUN + own + i % 4)) scores[i / 4][i % 4] = -INFINITY;
            top = fmaxf(top, scores[i / 4][i % 4]);
        }
        top = fmaxf(largest, warp_reduce<S::QUERY_THREADS>(top, Max()) * scale);
        float fade = power_of_two(largest - top);
        largest = top, total *= fade;
        if (own == 0) board.fades[index] = fade;
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            float(&w)[4] = scores[run];
#pragma unroll
            for (int i = 0; i < 4; i++) total += w[i] = power_of_two(w[i] * scale - top);
            *(uint2 *)&board.weights[index][run * RUN + own] = {narrow_pair(w[0], w[1]),
                                                                narrow_pair(w[2], w[3])};
        }
    }

    __device__ __forceinline__ void finish(const Attention &p, const QueryTile &tile,
                                           typename S::Board &board) {
        int index = threadIdx.x / S::QUERY_THREADS;
        total = warp_reduce<S::QUERY_THREADS>(total, Add());
        if (threadIdx.x % S::QUERY_THREADS) return;
        board.totals[index] = total;
        if (index < tile.count) write_level<S>(p, index, largest, total);
    }
};

template <typename S>
DEVICE void add_weighted(uint32_t stage, const typename S::Board &board,
                         float (&sums)[S::RESULT_TILES][S::VALUE_TILES][4]) {
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int eight = 0; eight < S::QUERY_TILES; eight++) {
        float fade = board.fades[8 * eight + lane / 4];
#pragma unroll
        for (int i = 0; i < 2 * S::VALUE_TILES; i++) sums[eight / 2][i / 2][eight % 2 * 2 + i % 2] *= fade;
    }
#pragma unroll
    for (int step = 0; step < S::POSITIONS / 16; step++) {
        uint32_t a[S::RESULT_TILES][4], b[4];
#pragma unroll
        for (int i = 0; i < S::RESULT_TILES; i++)
            load_matrices(
                a[i],
                shared_address(&board.weights[(16 * i + lane % 16) % S::QUERIES][16 * step + lane / 16 * 8]));
#pragma unroll
        for (int tile = 0; tile < S::VALUE_TILES; tile += 2) {
            load_values<S>(b, stage, step, threadIdx.x / 32 * S::VALUE_TILES + tile);
#pragma unroll
            for (int i = 0; i < S::RESULT_TILES; i++) {
                mma(sums[i][tile], a[i], b[0], b[1]);
                mma(sums[i][tile + 1], a[i], b[2], b[3]);
            }
        }
    }
}

template <typename S> static __global__ __maxnreg__(S::REGISTERS) void attend_decode(const Attention p) {
    extern __shared__ __align__(128) uint8_t shared[];
    auto &board = *(typename S::Board *)(shared + S::RING_BYTES);
    release_successor();
    QueryTile tile = p.tiles[own_tile()];
    RecordRing<S> ring(p, tile, shared);
    if (!ring.count) return await_inputs();
    Query query(p, tile, blockIdx.y, threadIdx.x / S::QUERY_THREADS);
    const Bf16 *from = query.in(p);
    asm volatile("" : "+l"(from));
    ring.start(p, tile);
    Scorer<S> scorer;
    scorer.load(p, from, ring.place(S::STAGES - 1), shared_address(board.scores));

    Weigher<S> weigher;
    float sums[S::RESULT_TILES][S::VALUE_TILES][4] = {};
#pragma unroll 1
    for (int stage = 0; stage < ring.count; stage++) {
        uint32_t records = ring.take(p, stage);
        scorer.score(records, board);
        __syncthreads();
        if (uniform(threadIdx.x / 32) < S::QUERIES * S::QUERY_THREADS / 32) {
            weigher.weigh(p, query, ring.first_position(stage), board);
            if (stage == ring.count - 1) weigher.finish(p, tile, board);
        }
        __syncthreads();
        add_weighted<S>(records, board, sums);
    }
#pragma unroll
    for (int eight = 0; eight < S::QUERY_TILES; eight++) {
        int index = 8 * eight + threadIdx.x % 32 / 4;
        if (index < tile.count)
            write_values<S>(p, tile, index, threadIdx.x / 32 * S::VALUE_TILES * 8, eight % 2, sums[eight / 2],
                            board.totals[index]);
    }
}
