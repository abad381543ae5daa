/* PagedAttention for few queries, where a stage must be used up as fast as memory brings the next. Every warp
 * serves all queries, so each value leaves shared memory only once. The block deals out each of three phases
 * anew: the scores by position and dimension, the online softmax by query, and the results by dimension. */
#pragma once

#include "backend/cuda/kernels/attention/paged_tile.cuh"

template <int KEY, int VALUE, int QUERIES_, int WARPS, int POSITIONS, int STAGES>
struct DecodeShape : StageShape<KEY, VALUE, WARPS, POSITIONS, STAGES> {
    static constexpr int QUERIES = QUERIES_;

    /* The scores: a warp takes 16 positions, one of SLICES slices of the key, and all tiles of 8 queries. */
    static constexpr int QUERY_TILES = QUERIES / 8;
    static constexpr int SLICES = 16 * WARPS / POSITIONS;
    static constexpr int KEY_STEPS = KEY / SLICES / 16;

    /* The results: a warp takes VALUE_TILES tiles of 8 dimensions, and all tiles of 16 queries. */
    static constexpr int RESULT_TILES = CEIL_DIV(QUERIES, 16);
    static constexpr int VALUE_TILES = VALUE / WARPS / 8;

    /* The softmax: so many threads take a query. */
    static constexpr int QUERY_THREADS = QUERIES <= 4 * WARPS ? 8 : 4;
    static_assert(QUERIES * QUERY_THREADS <= 32 * WARPS);

    /* With one token's queries, registers are left for a block of the kernel before or after. */
    static constexpr int REGISTERS = QUERY_THREADS == 8 ? 168 : 248;

    /* What one phase hands to the next. Rows are padded to spread them over the banks. */
    struct Exchange {
        float scores[SLICES][QUERIES][POSITIONS + 4];
        Bf16 probabilities[QUERIES][POSITIONS + 8];
        float rescale_factors[QUERIES];
        float softmax_sums[QUERIES];
        QueryResult results[QUERIES]; /* found before the PDL wait */
    };
    static constexpr int SHARED_BYTES = DecodeShape::RING_BYTES + sizeof(Exchange);
    /* At the start, queries that do not fit a stage pass through the scores' memory. */
    static_assert((QUERIES - POSITIONS) * DecodeShape::ROW_BYTES <= (int)sizeof(Exchange::scores));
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
#pragma unroll
        for (int i = 0; i < 4 * S::QUERY_TILES; i++)
            exchange.scores[slice][i / 4 * 8 + lane % 4 * 2 + i % 2][first + lane / 4 + i % 4 / 2 * 8] =
                acc[i / 4][i % 4];
    }
};

/* The online softmax of one query, by its threads, in base 2. It follows OnlineSoftmax. */
template <typename S> struct DecodeSoftmax {
    float running_max = -1e30F;
    float running_sum = 0; /* of only the thread's positions */

    __device__ __forceinline__ void update(const PagedAttention &p, const Query &query, int first,
                                           typename S::Exchange &exchange) {
        constexpr int RUN = 4 * S::QUERY_THREADS; /* positions that the query's threads take at a time */
        constexpr int RUNS = S::POSITIONS / RUN;
        int index = threadIdx.x / S::QUERY_THREADS;
        int own = threadIdx.x % S::QUERY_THREADS * 4;
        float scores[RUNS][4] = {};
        float new_max = -INFINITY;
        float scale = p.score_scale * (float)M_LOG2E;

        /* Add up the slices. */
#pragma unroll
        for (int i = 0; i < RUNS * S::SLICES; i++) {
            float4 partial = *(const float4 *)&exchange.scores[i / RUNS][index][i % RUNS * RUN + own];
            float(&sum)[4] = scores[i % RUNS];
            sum[0] += partial.x;
            sum[1] += partial.y;
            sum[2] += partial.z;
            sum[3] += partial.w;
        }

        /* Mask, and update the running max. */
#pragma unroll
        for (int i = 0; i < 4 * RUNS; i++) {
            if (!query.sees(p, first + i / 4 * RUN + own + i % 4)) scores[i / 4][i % 4] = -INFINITY;
            new_max = fmaxf(new_max, scores[i / 4][i % 4]);
        }
        new_max = fmaxf(running_max, warp_reduce<S::QUERY_THREADS>(new_max, Max()) * scale);
        float rescale_factor = exp2_approx(running_max - new_max);
        running_max = new_max;
        running_sum *= rescale_factor;
        if (own == 0) exchange.rescale_factors[index] = rescale_factor;

#pragma unroll
        /* The probabilities, not yet divided by their sum. */
        for (int run = 0; run < RUNS; run++) {
            float(&values)[4] = scores[run];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                values[i] = exp2_approx(values[i] * scale - new_max);
                running_sum += values[i];
            }
            *(uint2 *)&exchange.probabilities[index][run * RUN + own] = {to_bf16x2(values[0], values[1]),
                                                                         to_bf16x2(values[2], values[3])};
        }
    }

    /* After the last stage. */
    __device__ __forceinline__ void finish(typename S::Exchange &exchange) {
        int index = threadIdx.x / S::QUERY_THREADS;
        running_sum = warp_reduce<S::QUERY_THREADS>(running_sum, Add());
        if (threadIdx.x % S::QUERY_THREADS) return;
        exchange.softmax_sums[index] = running_sum;
        exchange.results[index].write_lse(running_max, running_sum);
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
        __syncthreads(); /* all slices' scores are written */
        if (warp_uniform(threadIdx.x / 32) < S::QUERIES * S::QUERY_THREADS / 32) {
            softmax.update(p, query, ring.first_position(stage), exchange);
            if (stage == ring.count - 1) softmax.finish(exchange);
        }
        __syncthreads(); /* the probabilities, rescale factors and any sums are written */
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
