/* PagedAttention for many queries. Each 16 have a team of TEAM warps. A warp takes its share of the key's
 * dimensions for the scores, which the team adds up, and then its share of the value's. */
#pragma once

#include "backend/cuda/kernels/attention/paged_tile.cuh"
#include "backend/cuda/kernels/attention/softmax.cuh"

template <int KEY, int VALUE, int TEAMS, int TEAM_, int POSITIONS>
struct PrefillShape : StageShape<KEY, VALUE, TEAMS * TEAM_, POSITIONS, 2> {
    static constexpr int TEAM = TEAM_;
    static constexpr int QUERIES = 16 * TEAMS;
    static constexpr int KEY_STEPS = KEY / TEAM / 16;    /* of a warp, 16 dimensions each */
    static constexpr int VALUE_TILES = VALUE / TEAM / 8; /* of a warp, 8 dimensions each */
    static constexpr int SCORE_TILES = POSITIONS / 8;
    static constexpr int SHARED_BYTES =
        PrefillShape::RING_BYTES + (TEAM > 1 ? PrefillShape::THREADS * SCORE_TILES * 16 : 0);
};

/* One of a lane's two queries, as its part of the A operands. */
template <typename S>
DEVICE void load_query(const PagedAttention &p, const Query &query, int first_dim, int which,
                       uint32_t (&q)[S::KEY_STEPS][4]) {
    int dim = first_dim + threadIdx.x % 4 * 2;
    const Bf16 *values = query.in(p) + dim;
#pragma unroll
    for (int i = 0; i < 2 * S::KEY_STEPS; i++)
        q[i / 2][i % 2 * 2 + which] = 8 * i < p.shape.key_dim - dim ? *(const uint32_t *)(values + 8 * i) : 0;
}

/* Q K^T for the team's 16 queries and a stage's positions. */
template <typename S>
DEVICE void compute_scores(uint32_t stage, float4 *exchange, const uint32_t (&q)[S::KEY_STEPS][4],
                           float (&scores)[S::SCORE_TILES][4]) {
    int warp = threadIdx.x / 32;
    int lane = threadIdx.x % 32;
    uint32_t keys = stage + (lane / 16 * 8 + lane % 8) * S::ROW_BYTES;
#pragma unroll
    for (int step = 0; step < S::KEY_STEPS; step++) {
        int chunk = (warp % S::TEAM * S::KEY_STEPS + step) * 2 + lane / 8 % 2;
#pragma unroll
        for (int tile = 0; tile < S::SCORE_TILES; tile += 2) {
            uint32_t b[4];
            ldmatrix(b, keys + tile * 8 * S::ROW_BYTES + (chunk ^ (lane % 8)) * 16);
            mma(scores[tile], q[step], b[0], b[1]);
            mma(scores[tile + 1], q[step], b[2], b[3]);
        }
    }

    /* Every member adds up the team's partial sums, in the same order. */
    if constexpr (S::TEAM > 1) {
#pragma unroll
        for (int tile = 0; tile < S::SCORE_TILES; tile++)
            exchange[(warp * S::SCORE_TILES + tile) * 32 + lane] = {scores[tile][0], scores[tile][1],
                                                                    scores[tile][2], scores[tile][3]};
        /* The team's own barrier: its partial sums are written. The ring's barrier comes before the next
         * ones. */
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
}

/* Adds a stage's probabilities times the warp's share of its values. */
template <typename S>
DEVICE void accumulate_values(uint32_t stage, const float (&probabilities)[S::SCORE_TILES][4],
                              float (&acc)[S::VALUE_TILES][4]) {
#pragma unroll
    for (int step = 0; step < S::POSITIONS / 16; step++) {
        uint32_t a[4], b[4];
        probabilities_operand(probabilities, step, a);
#pragma unroll
        for (int tile = 0; tile < S::VALUE_TILES; tile += 2) {
            load_values<S>(b, stage, step, threadIdx.x / 32 % S::TEAM * S::VALUE_TILES + tile);
            mma(acc[tile], a, b[0], b[1]);
            mma(acc[tile + 1], a, b[2], b[3]);
        }
    }
}

template <typename S>
static __global__ void __launch_bounds__(S::THREADS) paged_prefill(const PagedAttention p) {
    extern __shared__ __align__(128) uint8_t shared[];
    pdl_launch_dependents();

    /* Prologue, with the PDL wait in ring.start. */
    BlockWork work(p, blockIdx.x);
    const QueryTile &tile = work.tile;
    RecordRing<S> ring(p, work, shared);
    if (!ring.count) return;
    int warp = threadIdx.x / 32;
    int lane = threadIdx.x % 32;
    int index = warp / S::TEAM * 16 + lane / 4;
    Query queries[2] = {{p, tile, work.kv_head, index}, {p, tile, work.kv_head, index + 8}};
    ring.start(p, tile);
    uint32_t q[S::KEY_STEPS][4];
#pragma unroll
    for (int which = 0; which < 2; which++)
        load_query<S>(p, queries[which], warp % S::TEAM * S::KEY_STEPS * 16, which, q);

    /* Main loop. */
    OnlineSoftmax softmax;
    float acc[S::VALUE_TILES][4] = {};
#pragma unroll 1
    for (int stage = 0; stage < ring.count; stage++) {
        uint32_t records = ring.acquire(p, stage);
        float scores[S::SCORE_TILES][4] = {};
        compute_scores<S>(records, (float4 *)(shared + S::RING_BYTES), q, scores);

        /* Only stages at either end of the visible range need the mask. */
        int first = ring.first_position(stage);
        if (first + S::POSITIONS > queries[0].position ||
            (p.window && first <= ring.visible.high - p.window)) {
#pragma unroll
            for (int i = 0; i < 4 * S::SCORE_TILES; i++)
                if (!queries[i % 4 / 2].sees(p, first + i / 4 * 8 + lane % 4 * 2 + i % 2))
                    scores[i / 4][i % 4] = -INFINITY;
        }
        softmax.update(scores, p.score_scale * (float)M_LOG2E);
        softmax.rescale(acc);
        accumulate_values<S>(records, scores, acc);
    }

    /* Epilogue. */
#pragma unroll
    for (int which = 0; which < 2; which++, index += 8) {
        float running_sum = warp_reduce<4>(softmax.running_sum[which], Add());

        QueryResult result = find_result<S>(p, work, index);
        result.write_values(p, warp % S::TEAM * S::VALUE_TILES * 8, which, acc, running_sum);
        if (warp % S::TEAM == 0 && lane % 4 == 0) result.write_lse(softmax.running_max[which], running_sum);
    }
}
