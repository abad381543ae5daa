/* PagedAttention for many queries of grouped heads. A team of TEAM warps has QUERY_TILES tiles of 16 queries.
 * A warp takes its share of the key's dimensions for the scores, which the team adds up, and then its share
 * of the value's. */
#pragma once

#include "backend/cuda/kernels/attention/paged_tile.cuh"
#include "backend/cuda/kernels/attention/softmax.cuh"

template <int DIM, int QUERIES_, int WARPS, int TEAM_, int POSITIONS, int STAGES>
struct PrefillShape : StageShape<DIM, DIM, WARPS, POSITIONS, STAGES> {
    static constexpr int TEAM = TEAM_;
    static constexpr int QUERIES = QUERIES_;
    static constexpr int QUERY_TILES = QUERIES * TEAM / WARPS / 16;
    static constexpr int KEY_STEPS = DIM / TEAM / 16;  /* of a warp, 16 dimensions each */
    static constexpr int VALUE_TILES = DIM / TEAM / 8; /* of a warp, 8 dimensions each */
    static constexpr int SCORE_TILES = POSITIONS / 8;
    static constexpr int SHARED_BYTES =
        PrefillShape::RING_BYTES + (TEAM > 1 ? PrefillShape::THREADS * SCORE_TILES * 16 : 0);
    static_assert(TEAM == 1 || QUERY_TILES == 1);
};

/* The warp's share of Q K^T, for a stage's positions. */
template <typename S>
DEVICE void compute_scores(uint32_t stage, const uint32_t (&q)[S::QUERY_TILES][S::KEY_STEPS][4],
                           float (&scores)[S::QUERY_TILES][S::SCORE_TILES][4]) {
    int lane = threadIdx.x % 32;
    uint32_t keys =
        stage + (lane / 16 * 8 + lane % 8) * S::ROW_BYTES + threadIdx.x / 32 % S::TEAM * S::KEY_STEPS * 32;
#pragma unroll
    for (int step = 0; step < S::KEY_STEPS; step++) {
#pragma unroll
        for (int tile = 0; tile < S::SCORE_TILES; tile += 2) {
            uint32_t b[4];
            ldmatrix(b, keys + tile * 8 * S::ROW_BYTES + chunk_offset(2 * step, lane / 8 % 2));
#pragma unroll
            for (int i = 0; i < S::QUERY_TILES; i++) {
                mma(scores[i][tile], q[i][step], b[0], b[1]);
                mma(scores[i][tile + 1], q[i][step], b[2], b[3]);
            }
        }
    }
}

/* Every member adds up the team's partial sums, in the same order. */
template <typename S> DEVICE void add_team_scores(float4 *exchange, float (&scores)[S::SCORE_TILES][4]) {
    int warp = threadIdx.x / 32;
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int tile = 0; tile < S::SCORE_TILES; tile++)
        exchange[(warp * S::SCORE_TILES + tile) * 32 + lane] = {scores[tile][0], scores[tile][1],
                                                                scores[tile][2], scores[tile][3]};
    /* The team's own barrier: its partial sums are written. The ring's barrier comes before the next ones. */
    named_barrier(1 + warp / S::TEAM, 32 * S::TEAM);
#pragma unroll
    for (int tile = 0; tile < S::SCORE_TILES; tile++) {
        float4 sum = {};
#pragma unroll
        for (int member = 0; member < S::TEAM; member++) {
            float4 partial =
                exchange[((warp / S::TEAM * S::TEAM + member) * S::SCORE_TILES + tile) * 32 + lane];
            sum.x += partial.x;
            sum.y += partial.y;
            sum.z += partial.z;
            sum.w += partial.w;
        }
        scores[tile][0] = sum.x;
        scores[tile][1] = sum.y;
        scores[tile][2] = sum.z;
        scores[tile][3] = sum.w;
    }
}

/* Adds a stage's probabilities times the warp's share of its values. */
template <typename S>
DEVICE void accumulate_values(uint32_t stage, const float (&probabilities)[S::QUERY_TILES][S::SCORE_TILES][4],
                              float (&acc)[S::QUERY_TILES][S::VALUE_TILES][4]) {
    uint32_t own_share = stage + threadIdx.x / 32 % S::TEAM * S::VALUE_TILES * 16;
#pragma unroll
    for (int step = 0; step < S::POSITIONS / 16; step++) {
        uint32_t a[S::QUERY_TILES][4], b[4];
#pragma unroll
        for (int i = 0; i < S::QUERY_TILES; i++) accumulators_operand(probabilities[i], step, a[i]);
#pragma unroll
        for (int tile = 0; tile < S::VALUE_TILES; tile += 2) {
            load_values<S>(b, own_share, step, tile);
#pragma unroll
            for (int i = 0; i < S::QUERY_TILES; i++) {
                mma(acc[i][tile], a[i], b[0], b[1]);
                mma(acc[i][tile + 1], a[i], b[2], b[3]);
            }
        }
    }
}

template <typename S>
static __global__ void __launch_bounds__(S::THREADS) paged_prefill(const PagedAttention p) {
    extern __shared__ __align__(128) uint8_t shared[];
    pdl_launch_dependents();

    /* Prologue, with the PDL wait in ring.start. */
    BlockWork work(p, blockIdx.x);
    RecordRing<S> ring(p, work, shared);
    if (!ring.count) return;
    int warp = threadIdx.x / 32;
    int lane = threadIdx.x % 32;
    int index = warp / S::TEAM * S::QUERY_TILES * 16 + lane / 4;
    ring.start(p, work.tile);
    Query queries[S::QUERY_TILES][2];
    uint32_t q[S::QUERY_TILES][S::KEY_STEPS][4];
#pragma unroll
    for (int i = 0; i < S::QUERY_TILES; i++) {
        queries[i][0] = {p, work.tile, work.kv_head, index + 16 * i};
        queries[i][1] = {p, work.tile, work.kv_head, index + 16 * i + 8};
#pragma unroll
        for (int step = 0; step < S::KEY_STEPS; step++)
            load_query_operand(p, queries[i], (warp % S::TEAM * S::KEY_STEPS + step) * 16, q[i][step]);
    }

    /* Main loop. */
    OnlineSoftmax softmax[S::QUERY_TILES];
    float acc[S::QUERY_TILES][S::VALUE_TILES][4] = {};
#pragma unroll 1
    for (int stage = 0; stage < ring.count; stage++) {
        uint32_t records = ring.acquire(p, stage);
        float scores[S::QUERY_TILES][S::SCORE_TILES][4] = {};
        compute_scores<S>(records, q, scores);
        if constexpr (S::TEAM > 1) add_team_scores<S>((float4 *)(shared + S::RING_BYTES), scores[0]);
#pragma unroll
        for (int i = 0; i < S::QUERY_TILES; i++) ring.mask_scores(p, stage, queries[i], scores[i]);
        bool must_rescale = false;
#pragma unroll
        for (int i = 0; i < S::QUERY_TILES; i++) {
            softmax[i].update(scores[i], p.score_scale * (float)M_LOG2E);
            must_rescale |= softmax[i].must_rescale();
        }
        if (must_rescale) {
#pragma unroll
            for (int i = 0; i < S::QUERY_TILES; i++) softmax[i].rescale(acc[i]);
        }
        accumulate_values<S>(records, scores, acc);
    }

    /* Epilogue. Reading the block's work again spares the loop its registers. */
    BlockWork again(p, blockIdx.x);
#pragma unroll
    for (int i = 0; i < 2 * S::QUERY_TILES; i++) {
        int which = i % 2;
        float running_sum = warp_reduce<4>(softmax[i / 2].running_sum[which], Add());
        QueryResult result = find_result<S>(p, again, index + 8 * i);
        result.write_values(p, warp % S::TEAM * S::VALUE_TILES * 8, which, acc[i / 2], running_sum);
        if (warp % S::TEAM == 0 && lane % 4 == 0)
            result.write_lse(softmax[i / 2].running_max[which], running_sum);
    }
}
