/* PagedAttention for few queries, where a stage must be used up as fast as memory brings the next. Every warp
 * serves all queries, so each value leaves shared memory only once. The block deals out each of three phases
 * anew: the scores by position and dimension, the online softmax by query, and the results by dimension. */
#pragma once

#include "backend/cuda/kernels/attention/decode_softmax.cuh"
#include "backend/cuda/kernels/attention/paged_tile.cuh"

template <int KEY, int VALUE, int QUERIES_, int WARPS, int POSITIONS, int STAGES>
struct DecodeShape : StageShape<KEY, VALUE, WARPS, POSITIONS, STAGES>,
                     SoftmaxShape<QUERIES_, WARPS, POSITIONS, 16 * WARPS / POSITIONS> {
    using Exchange = typename DecodeShape::SoftmaxShape::Exchange;

    /* The scores: a warp takes 16 positions, one of SLICES slices of the key, and all tiles of 8 queries. */
    static constexpr int KEY_STEPS = KEY / DecodeShape::SLICES / 16;

    /* The results: a warp takes VALUE_TILES tiles of 8 dimensions, and all tiles of 16 queries. */
    static constexpr int RESULT_TILES = CEIL_DIV(QUERIES_, 16);
    static constexpr int VALUE_TILES = VALUE / WARPS / 8;

    static constexpr int SHARED_BYTES = DecodeShape::RING_BYTES + sizeof(Exchange);
    /* At the start, queries that do not fit a stage pass through the scores' memory. */
    static_assert((QUERIES_ - POSITIONS) * DecodeShape::ROW_BYTES <= (int)sizeof(Exchange::scores));
};

/* A warp's slice of all queries, as B operands: that wastes fewer columns than A would rows. */
template <typename S> struct QueryOperands {
    uint32_t q[S::QUERY_TILES][CEIL_DIV(S::KEY_STEPS, 2)][4];
    int slice = threadIdx.x / 32 % S::SLICES;
    int first = threadIdx.x / 32 / S::SLICES * 16; /* the warp's first position in a stage */

    /* A query's threads copy it to `stage`, or to `spare` if that is full, and then every warp reads its
     * slice. `from` is the thread's own query. */
    __device__ __forceinline__ void load(const PagedAttention &p, const Bf16 *from, uint32_t stage,
                                         uint32_t spare) {
        auto row_address = [&](int row) {
            return row < S::POSITIONS ? stage + row * S::ROW_BYTES
                                      : spare + (row - S::POSITIONS) * S::ROW_BYTES;
        };
        int row = threadIdx.x / S::QUERY_THREADS;
        int lane = threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < S::KEY / 8; i += S::QUERY_THREADS) {
            int chunk = i % 8 + threadIdx.x % S::QUERY_THREADS;
            int col = i / 8 * 64;
            if (row < S::QUERIES)
                cp_async(row_address(row) + (chunk ^ (row % 8)) * 16 + 2 * col, from + 8 * chunk + col,
                         8 * chunk + col < p.shape.key_dim);
        }
        cp_async_commit();
        cp_async_wait<0>();
        __syncthreads(); /* all queries have landed */
#pragma unroll
        for (int step = 0; step < S::KEY_STEPS; step += 2) {
            int chunk = min((slice * S::KEY_STEPS + step) * 2 + lane / 8, S::KEY / 8 - 1);
#pragma unroll
            for (int tile = 0; tile < S::QUERY_TILES; tile++)
                ldmatrix(q[tile][step / 2],
                         row_address(8 * tile) + lane % 8 * S::ROW_BYTES + (chunk ^ (lane % 8)) * 16);
        }
    }

    /* The warp's partial sums of K Q^T. */
    __device__ __forceinline__ void compute_scores(uint32_t stage, typename S::Exchange &exchange) const {
        int lane = threadIdx.x % 32;
        float acc[S::QUERY_TILES][4] = {};
#pragma unroll
        for (int step = 0; step < S::KEY_STEPS; step++) {
            uint32_t a[4];
            int chunk = (slice * S::KEY_STEPS + step) * 2 + lane / 16;
            ldmatrix(a, stage + (first + lane % 16) * S::ROW_BYTES + (chunk ^ (lane % 8)) * 16);
#pragma unroll
            for (int tile = 0; tile < S::QUERY_TILES; tile++)
                mma(acc[tile], a, q[tile][step / 2][step % 2 * 2], q[tile][step / 2][step % 2 * 2 + 1]);
        }
        exchange.write_scores(slice, first, acc);
    }
};

/* Rescales the warp's results, and adds a stage's probabilities times its values. */
template <typename S>
DEVICE void accumulate_values(uint32_t stage, const typename S::Exchange &exchange,
                              float (&acc)[S::RESULT_TILES][S::VALUE_TILES][4]) {
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int query_tile = 0; query_tile < S::QUERY_TILES; query_tile++) {
        float rescale_factor = exchange.rescale_factors[8 * query_tile + lane / 4];
#pragma unroll
        for (int i = 0; i < 2 * S::VALUE_TILES; i++)
            acc[query_tile / 2][i / 2][query_tile % 2 * 2 + i % 2] *= rescale_factor;
    }
#pragma unroll
    for (int step = 0; step < S::POSITIONS / 16; step++) {
        uint32_t a[S::RESULT_TILES][4], b[4];
#pragma unroll
        for (int i = 0; i < S::RESULT_TILES; i++)
            ldmatrix(
                a[i],
                shared_address(
                    &exchange.probabilities[(16 * i + lane % 16) % S::QUERIES][16 * step + lane / 16 * 8]));
#pragma unroll
        for (int tile = 0; tile < S::VALUE_TILES; tile += 2) {
            load_values<S>(b, stage, step, threadIdx.x / 32 * S::VALUE_TILES + tile);
#pragma unroll
            for (int i = 0; i < S::RESULT_TILES; i++) {
                mma(acc[i][tile], a[i], b[0], b[1]);
                mma(acc[i][tile + 1], a[i], b[2], b[3]);
            }
        }
    }
}

template <typename S> static __global__ __maxnreg__(S::REGISTERS) void paged_decode(const PagedAttention p) {
    extern __shared__ __align__(128) uint8_t shared[];
    auto &exchange = *(typename S::Exchange *)(shared + S::RING_BYTES);
    pdl_launch_dependents();

    /* Prologue, with the PDL wait in ring.start. */
    BlockWork work(p, blockIdx.x);
    const QueryTile &tile = work.tile;
    RecordRing<S> ring(p, work, shared);
    if (!ring.count) return pdl_wait();
    Query query(p, tile, work.kv_head, threadIdx.x / S::QUERY_THREADS);
    if (threadIdx.x < S::QUERIES) exchange.results[threadIdx.x] = find_result<S>(p, work, threadIdx.x);
    const Bf16 *from = query.in(p);
    asm volatile("" : "+l"(from)); /* keeps the address arithmetic before the wait */
    ring.start(p, tile);
    QueryOperands<S> operands;
    operands.load(p, from, ring.stage_address(S::STAGES - 1), shared_address(exchange.scores));

    /* Main loop. */
    DecodeSoftmax<S> softmax;
    float acc[S::RESULT_TILES][S::VALUE_TILES][4] = {};
#pragma unroll 1
    for (int stage = 0; stage < ring.count; stage++) {
        uint32_t records = ring.acquire(p, stage);
        operands.compute_scores(records, exchange);
        softmax.run(p, query, ring.first_position(stage), stage == ring.count - 1, exchange);
        accumulate_values<S>(records, exchange, acc);
    }

    /* Epilogue. */
#pragma unroll
    for (int query_tile = 0; query_tile < S::QUERY_TILES; query_tile++) {
        int index = 8 * query_tile + threadIdx.x % 32 / 4;
        QueryResult result = exchange.results[index];
        result.write_values(p, threadIdx.x / 32 * S::VALUE_TILES * 8, query_tile % 2, acc[query_tile / 2],
                            exchange.softmax_sums[index]);
    }
}
