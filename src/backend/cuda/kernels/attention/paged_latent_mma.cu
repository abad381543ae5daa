/* PagedAttention of 64 queries over latents, for GPUs without wgmma.
 *
 * A warp has no registers for both the queries and the results of 576 dimensions, so warps are specialized.
 * Each score warp turns a stage into the probabilities of 16 queries. A stage later, each value warp
 * multiplies those of all queries by its 64 dimensions of the values. One role's softmax and loads thus hide
 * behind the other's mma. The roles meet at one barrier for each stage. */
#include "backend/cuda/kernels/attention/paged_tile.cuh"
#include "backend/cuda/kernels/attention/softmax.cuh"

constexpr PagedTile TILE = PAGED_TILES[PAGED_LATENT_64];
constexpr int QUERY_TILES = TILE.queries / 16; /* one for each score warp */
constexpr int VALUE_WARPS = TILE.warps - QUERY_TILES;
constexpr int COPY_WARPS = 4;                                 /* the first value warps also fill the ring */
constexpr int VALUE_TILES = TILE.value_dim / VALUE_WARPS / 8; /* of a warp, 8 dimensions each */

/* A pair of score warps shares its two tiles of queries, and takes every other step of 16 dimensions. So each
 * key that is loaded serves two tiles. Registers hold three of every four of those operands. */
constexpr int KEY_STEPS = TILE.key_dim / 32;
constexpr int OPERANDS = 2 * KEY_STEPS;
constexpr int SHARED_OPERANDS = OPERANDS / 4;

struct S : StageShape<TILE.key_dim, TILE.value_dim, COPY_WARPS, TILE.positions, TILE.stages> {
    static constexpr int QUERIES = TILE.queries;
    static constexpr int STAGES_AHEAD = STAGES - 2; /* each role is reading one */
};
static_assert(S::POSITIONS == 16);

/* Queries and probabilities lie as A operands, by lane. Pairs of floats are for a lane's two queries. */
struct Exchange {
    uint4 queries[QUERY_TILES][SHARED_OPERANDS][32];
    float4 partial_scores[QUERY_TILES][2][32];
    uint4 probabilities[2][QUERY_TILES][32];
    float2 rescale_factors[2][QUERY_TILES][8];
    float2 softmax_sums[QUERY_TILES][8];
};
static_assert(S::RING_BYTES + sizeof(Exchange) == paged_shared_bytes(TILE));

/* After it, stage n has landed and the probabilities of stage n - 1 are written, for its n-th call. */
DEVICE void stage_barrier() { named_barrier(1, 32 * TILE.warps); }

DEVICE uint4 pack(const uint32_t (&operand)[4]) { return {operand[0], operand[1], operand[2], operand[3]}; }

DEVICE void unpack(uint4 vector, uint32_t (&operand)[4]) {
    operand[0] = vector.x;
    operand[1] = vector.y;
    operand[2] = vector.z;
    operand[3] = vector.w;
}

/* Operand 2 * step is of the warp's own tile, and the next of its partner's. */
struct QueryOperands {
    uint4 in_registers[OPERANDS - SHARED_OPERANDS];
    uint4 *in_shared; /* each lane reads back only what it wrote */

    __device__ __forceinline__ uint4 &operator[](int i) {
        return i % 4 == 3 ? in_shared[i / 4 * 32] : in_registers[i - i / 4];
    }
};

/* Q K^T for the warp's own tile. Both warps of the pair call it. */
DEVICE void compute_scores(uint32_t stage, QueryOperands &q, Exchange &exchange, int query_tile,
                           float (&scores)[2][4]) {
    int lane = threadIdx.x % 32;
    uint32_t keys = stage + (lane / 16 * 8 + lane % 8) * S::ROW_BYTES;
    float acc[2][2][4] = {};
#pragma unroll
    for (int step = 0; step < KEY_STEPS; step++) {
        uint32_t a[4], b[4];
        ldmatrix(b, keys + chunk_offset(4 * step, query_tile % 2 * 2 + lane / 8 % 2));
#pragma unroll
        for (int i = 0; i < 2; i++) {
            unpack(q[2 * step + i], a);
            mma(acc[i][0], a, b[0], b[1]);
            mma(acc[i][1], a, b[2], b[3]);
        }
    }

    /* Swap partial sums with the partner. */
#pragma unroll
    for (int i = 0; i < 2; i++)
        exchange.partial_scores[query_tile ^ 1][i][lane] = {acc[1][i][0], acc[1][i][1], acc[1][i][2],
                                                            acc[1][i][3]};
    named_barrier(2 + query_tile / 2, 64); /* both are written; stage_barrier comes before the next ones */
#pragma unroll
    for (int i = 0; i < 2; i++) {
        float4 theirs = exchange.partial_scores[query_tile][i][lane];
        scores[i][0] = acc[0][i][0] + theirs.x;
        scores[i][1] = acc[0][i][1] + theirs.y;
        scores[i][2] = acc[0][i][2] + theirs.z;
        scores[i][3] = acc[0][i][3] + theirs.w;
    }
}

DEVICE void run_score_warp(const PagedAttention &p, const BlockWork &work, const RecordRing<S> &ring,
                           Exchange &exchange, int query_tile) {
    int lane = threadIdx.x % 32;
    int index = 16 * query_tile + lane / 4;
    Query queries[2][2];
#pragma unroll
    for (int i = 0; i < 4; i++) queries[i / 2][i % 2] = {p, work.tile, work.kv_head, index ^ (8 * i)};
    pdl_wait();
    if (query_tile / 2 * 32 >= work.tile.count) {
#pragma unroll 1
        for (int stage = 0; stage <= ring.count; stage++) stage_barrier();
        return;
    }

    /* The queries. */
    QueryOperands q;
    q.in_shared = &exchange.queries[query_tile][0][lane];
#pragma unroll
    for (int i = 0; i < OPERANDS; i++) {
        uint32_t a[4];
        load_query_operand(p, queries[i % 2], i / 2 * 32 + query_tile % 2 * 16, a);
        q[i] = pack(a);
    }

    /* Main loop. */
    OnlineSoftmax softmax;
#pragma unroll 1
    for (int stage = 0; stage < ring.count; stage++) {
        stage_barrier();
        float scores[2][4];
        compute_scores(ring.stage_address(stage), q, exchange, query_tile, scores);
        ring.mask_scores(p, stage, queries[0], scores);
        softmax.update(scores, p.score_scale * (float)M_LOG2E);
        uint32_t a[4];
        accumulators_operand(scores, 0, a);
        exchange.probabilities[stage % 2][query_tile][lane] = pack(a);
        if (lane % 4 == 0)
            exchange.rescale_factors[stage % 2][query_tile][lane / 4] = {softmax.rescale_factors[0],
                                                                         softmax.rescale_factors[1]};
    }

    /* Epilogue. Reading the block's work again spares the loop its registers. */
    float2 sums = {warp_reduce<4>(softmax.running_sum[0], Add()),
                   warp_reduce<4>(softmax.running_sum[1], Add())};
    if (lane % 4 == 0) exchange.softmax_sums[query_tile][lane / 4] = sums;
    stage_barrier();
    if (lane % 4) return;
    BlockWork again(p, blockIdx.x);
    find_result<S>(p, again, index).write_lse(softmax.running_max[0], sums.x);
    find_result<S>(p, again, index + 8).write_lse(softmax.running_max[1], sums.y);
}

/* Rescales the warp's results, and adds a stage's probabilities times its values. */
DEVICE void accumulate_values(uint32_t records, const Exchange &exchange, int parity, int query_tiles,
                              float (&acc)[QUERY_TILES][VALUE_TILES][4]) {
    int lane = threadIdx.x % 32;
    uint32_t b[VALUE_TILES / 2][4];
#pragma unroll
    for (int tile = 0; tile < VALUE_TILES; tile += 2)
        load_values<S>(b[tile / 2], records + threadIdx.x / 32 * VALUE_TILES * 16, 0, tile);
#pragma unroll
    for (int query_tile = 0; query_tile < QUERY_TILES; query_tile++) {
        if (query_tile >= query_tiles) break;
        float2 factors = exchange.rescale_factors[parity][query_tile][lane / 4];
        uint32_t a[4];
        unpack(exchange.probabilities[parity][query_tile][lane], a);
        OnlineSoftmax softmax = {.rescale_factors = {factors.x, factors.y}};
        if (softmax.must_rescale()) softmax.rescale(acc[query_tile]);
#pragma unroll
        for (int tile = 0; tile < VALUE_TILES; tile++)
            mma(acc[query_tile][tile], a, b[tile / 2][tile % 2 * 2], b[tile / 2][tile % 2 * 2 + 1]);
    }
}

DEVICE void run_value_warp(const PagedAttention &p, const BlockWork &work, RecordRing<S> &ring,
                           const Exchange &exchange, int warp) {
    int query_tiles = warp_uniform(CEIL_DIV(work.tile.count, 16));
    bool copies = warp < COPY_WARPS;
    if (copies) ring.start(p, work.tile);
    pdl_wait();

    /* Main loop, a stage behind the score warps. */
    float acc[QUERY_TILES][VALUE_TILES][4] = {};
#pragma unroll 1
    for (int stage = 0; stage <= ring.count; stage++) {
        if (copies) ring.await_own_copies(p, stage);
        stage_barrier();
        if (copies) ring.copy(p, stage + S::STAGES_AHEAD);

        /* A barrier of this warp alone orders nothing, and costs no time. Racecheck reports false hazards
         * unless both roles pass as many barriers in a stage. */
        named_barrier(2 + QUERY_TILES / 2 + warp, 32);
        if (stage)
            accumulate_values(ring.stage_address(stage - 1), exchange, (stage - 1) % 2, query_tiles, acc);
    }

    /* Epilogue. */
    BlockWork again(p, blockIdx.x);
    int row = threadIdx.x % 32 / 4;
#pragma unroll
    for (int query_tile = 0; query_tile < QUERY_TILES; query_tile++) {
        if (query_tile >= query_tiles) break;
        float2 sums = exchange.softmax_sums[query_tile][row];
#pragma unroll
        for (int which = 0; which < 2; which++)
            find_result<S>(p, again, 16 * query_tile + 8 * which + row)
                .write_values(p, threadIdx.x / 32 * VALUE_TILES * 8, which, acc[query_tile],
                              which ? sums.y : sums.x);
    }
}

static __global__ void __launch_bounds__(32 * TILE.warps) paged_latent_mma(const PagedAttention p) {
    extern __shared__ __align__(128) uint8_t shared[];
    auto &exchange = *(Exchange *)(shared + S::RING_BYTES);
    pdl_launch_dependents();
    BlockWork work(p, blockIdx.x);
    RecordRing<S> ring(p, work, shared);
    if (!ring.count) return pdl_wait();
    int warp = warp_uniform(threadIdx.x / 32);
    if (warp < VALUE_WARPS)
        run_value_warp(p, work, ring, exchange, warp);
    else
        run_score_warp(p, work, ring, exchange, warp - VALUE_WARPS);
}

void launch_paged_latent_mma(const Launch *launch, const PagedAttention *p) {
    launch_kernel<paged_latent_mma>(launch, *p);
}
