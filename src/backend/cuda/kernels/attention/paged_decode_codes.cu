/* PagedAttention for few queries over an 8-bit cache. Half the bytes leave half the time for each position,
 * so the codes stay as they are in shared memory, and are widened in registers on their way to the tensor
 * cores.
 *
 * The three phases are those of paged_decode.cuh. Here both products have the records as their A operand and
 * the queries along N, where 24 of them need no padding. */
#include "backend/cuda/kernels/attention/decode_softmax.cuh"
#include "backend/cuda/kernels/attention/paged_codes.cuh"
#include "backend/cuda/kernels/attention/paged_tile.cuh"

constexpr int SLICE_STEPS = CODE_SLICE_DIMS / 16;

template <PagedTileId ID, CacheType TYPE_>
struct CodeShape : CodeFactors<TYPE_>,
                   SoftmaxShape<PAGED_TILES[ID].queries, PAGED_TILES[ID].warps, PAGED_TILES[ID].positions,
                                PAGED_TILES[ID].value_dim / CODE_SLICE_DIMS> {
    static constexpr PagedTile TILE = PAGED_TILES[ID];
    static constexpr int KEY = TILE.key_dim;
    static constexpr int VALUE = TILE.value_dim;
    static constexpr int POSITIONS = TILE.positions;
    static constexpr int STAGES = TILE.stages;
    static constexpr int STAGES_AHEAD = STAGES - 1;
    static constexpr int THREADS = 32 * TILE.warps;
    static constexpr bool LATENT = KEY != VALUE;
    static constexpr bool KEEPS_CODES = true;

    /* A stage is the records, and then their scales. Each run of records that fills whole lines of 128 bytes
     * is padded by 16, which spreads any eight records over all banks. */
    static constexpr int RECORD_BYTES = LATENT ? KEY : KEY + VALUE;
    static constexpr int RUN_RECORDS = LATENT ? 2 : 1;
    static constexpr int RUN_BYTES = RUN_RECORDS * RECORD_BYTES;
    static constexpr int SCALES_AT = POSITIONS / RUN_RECORDS * (RUN_BYTES + 16);
    static constexpr int STAGE_BYTES = SCALES_AT + POSITIONS * INT8_CACHE_SCALE_BYTES;
    static constexpr int RING_BYTES = STAGES * STAGE_BYTES;
    static_assert(RING_BYTES + sizeof(typename CodeShape::Exchange) == paged_shared_bytes(TILE));

    /* The scores: a warp takes tiles of 16 positions, and a slice of the key. With latents, each slice also
     * has 16 of the rotary key's dimensions. */
    static constexpr int POSITION_TILES = POSITIONS / 16 * CodeShape::SLICES / TILE.warps;
    static constexpr int KEY_STEPS = SLICE_STEPS + LATENT;
    static_assert(KEY == 16 * KEY_STEPS * CodeShape::SLICES);

    /* The results: a warp takes tiles of 16 dimensions. */
    static constexpr int VALUE_TILES = VALUE / TILE.warps / 16;

    DEVICE int record_offset(int record) { return record * RECORD_BYTES + record / RUN_RECORDS * 16; }

    /* Eight threads take a run. Records that no query sees are copied too, since no code widens to a NaN. */
    DEVICE void copy_codes(uint32_t stage, const uint8_t *records, uint64_t policy) {
        constexpr int RUNS = POSITIONS / RUN_RECORDS;
        int run = threadIdx.x / 8;
        uint32_t to =
            per_thread_address(stage + keep_in_register(run * (RUN_BYTES + 16) + threadIdx.x % 8 * 16));
        const uint8_t *from = records + run * RUN_BYTES + threadIdx.x % 8 * 16;
        if (RUNS < THREADS / 8 && run >= RUNS) return;
#pragma unroll
        for (int i = 0; i < RUNS; i += THREADS / 8) {
#pragma unroll
            for (int at = 0; at < RUN_BYTES; at += 128)
                cp_async(to + i * (RUN_BYTES + 16) + at, from + i * RUN_BYTES + at, true, policy);
        }
    }

    /* Those of the stage's records from `record` on. */
    template <typename Words> DEVICE Words scales(uint32_t stage, int record) {
        if (TYPE_ != CACHE_INT8) return {};
        return *(const Words *)__cvta_shared_to_generic(stage + SCALES_AT + record * INT8_CACHE_SCALE_BYTES);
    }
};

/* A warp's slice of all queries, as B operands. */
template <typename S> struct SliceOperands {
    uint2 q[S::QUERY_TILES][S::KEY_STEPS];
    int slice = threadIdx.x / 32 % S::SLICES;
    int first =
        threadIdx.x / 32 / S::SLICES * S::POSITION_TILES * 16; /* the warp's first position in a stage */

    __device__ __forceinline__ int first_dim(int step) const {
        return step < SLICE_STEPS ? slice * CODE_SLICE_DIMS + 16 * step : S::VALUE + 16 * slice;
    }

    /* `from` has the query of the lane's quad in each tile. */
    __device__ __forceinline__ void load(const Bf16 *const (&from)[S::QUERY_TILES]) {
#pragma unroll
        for (int i = 0; i < S::QUERY_TILES * S::KEY_STEPS; i++) {
            int tile = i / S::KEY_STEPS;
            int step = i % S::KEY_STEPS;
            uint2 values = __ldca((const uint2 *)(from[tile] + first_dim(step)) + threadIdx.x % 4);
            q[tile][step] = {S::enlarge(values.x), S::enlarge(values.y)};
        }
    }

    /* The warp's partial sums of K Q^T. */
    __device__ __forceinline__ void compute_scores(uint32_t stage, typename S::Exchange &exchange) const {
        int lane = threadIdx.x % 32;
        float acc[S::POSITION_TILES][S::QUERY_TILES][4] = {};
        uint32_t scales[S::POSITION_TILES][2];
#pragma unroll
        for (int i = 0; i < 2 * S::POSITION_TILES; i++)
            scales[i / 2][i % 2] = S::template scales<uint32_t>(stage, first + 8 * i + lane / 4);
        uint32_t keys = stage + S::record_offset(first + lane % 16);
        uint32_t codes[S::POSITION_TILES][4]; /* of two steps */
#pragma unroll
        for (int step = 0; step < S::KEY_STEPS; step++) {
            bool rotary = step == SLICE_STEPS;
#pragma unroll
            for (int i = 0; i < S::POSITION_TILES; i++) {
                if (step % 2 == 0)
                    ldmatrix(codes[i], keys + S::record_offset(16 * i) + first_dim(step) +
                                           (rotary ? 0 : lane / 16 * 16));
                uint32_t a[4];
                auto widener = [&](int row) {
                    return Widener<S::TYPE>(scale_pair(scales[i][row], scales[i][row], rotary));
                };
                widen_keys({widener(0), widener(1)}, codes[i] + step % 2 * 2, a);
#pragma unroll
                for (int tile = 0; tile < S::QUERY_TILES; tile++)
                    mma(acc[i][tile], a, q[tile][step].x, q[tile][step].y);
            }
        }
#pragma unroll
        for (int i = 0; i < S::POSITION_TILES; i++) exchange.write_scores(slice, first + 16 * i, acc[i]);
    }
};

/* Rescales the warp's results, and adds V^T P^T for a stage. */
template <typename S>
DEVICE void accumulate_codes(uint32_t stage, const typename S::Exchange &exchange,
                             float (&acc)[S::VALUE_TILES][S::QUERY_TILES][4]) {
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int tile = 0; tile < S::QUERY_TILES; tile++) {
        float2 factors = *(const float2 *)&exchange.rescale_factors[8 * tile + lane % 4 * 2];
#pragma unroll
        for (int i = 0; i < 4 * S::VALUE_TILES; i++) acc[i / 4][tile][i % 4] *= i % 2 ? factors.y : factors.x;
    }
    uint32_t values = stage + S::record_offset(lane % 16) + (S::LATENT ? 0 : S::KEY) +
                      (threadIdx.x / 32 * S::VALUE_TILES + lane / 16) * 16;
    uint32_t b[S::QUERY_TILES][4]; /* of two steps */
#pragma unroll
    for (int step = 0; step < S::POSITIONS / 16; step++) {
#pragma unroll
        for (int tile = 0; tile < S::QUERY_TILES && step % 2 == 0; tile++)
            ldmatrix(b[tile],
                     shared_address(&exchange.probabilities[8 * tile + lane % 8][16 * step + lane / 8 * 8]));
        auto widener_from = [&](int position) {
            uint2 scales = S::template scales<uint2>(stage, position + lane % 4 * 2);
            return Widener<S::TYPE>(scale_pair(scales.x, scales.y, !S::LATENT));
        };
        Widener<S::TYPE> wideners[2] = {widener_from(16 * step), widener_from(16 * step + 8)};
        uint32_t codes[4]; /* of two tiles */
#pragma unroll
        for (int i = 0; i < S::VALUE_TILES; i++) {
            if (i % 2 == 0) ldmatrix_trans(codes, values + S::record_offset(16 * step) + 16 * i);
            uint32_t a[4];
            widen_values(wideners, codes + i % 2 * 2, a);
#pragma unroll
            for (int tile = 0; tile < S::QUERY_TILES; tile++)
                mma(acc[i][tile], a, b[tile][step % 2 * 2], b[tile][step % 2 * 2 + 1]);
        }
    }
}

template <typename S>
static __global__ __maxnreg__(S::REGISTERS) void paged_decode_codes(const PagedAttention p) {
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
    const Bf16 *from[S::QUERY_TILES];
#pragma unroll
    for (int i = 0; i < S::QUERY_TILES; i++) {
        from[i] = Query(p, tile, work.kv_head, 8 * i + threadIdx.x % 32 / 4).in(p);
        asm volatile("" : "+l"(from[i])); /* keeps the address arithmetic before the wait */
    }
    ring.start(p, tile);
    SliceOperands<S> operands;
    operands.load(from);

    /* Main loop. */
    DecodeSoftmax<S, S::HALF_SHIFT> softmax;
    float acc[S::VALUE_TILES][S::QUERY_TILES][4] = {};
#pragma unroll 1
    for (int stage = 0; stage < ring.count; stage++) {
        uint32_t records = ring.acquire(p, stage);
        operands.compute_scores(records, exchange);
        softmax.run(p, query, ring.first_position(stage), stage == ring.count - 1, exchange);
        accumulate_codes<S>(records, exchange, acc);
    }

    /* Epilogue. */
#pragma unroll
    for (int i = 0; i < 2 * S::QUERY_TILES; i++)
        S::write_values(exchange.results[own_query(i)], exchange.softmax_sums[own_query(i)],
                        threadIdx.x / 32 * S::VALUE_TILES * 16, i, acc);
}

void launch_paged_decode_codes(const Launch *launch, const PagedAttention *p) {
    with_index<COUNT_OF(PAGED_TILES)>(p->tile, [&](auto index) {
        constexpr PagedTileId ID = (PagedTileId) decltype(index)::value;
        if constexpr (PAGED_TILES[ID].codes && !PAGED_TILES[ID].wgmma) {
            with_code_type(p->cache, [&](auto type) {
                launch_kernel<paged_decode_codes<CodeShape<ID, decltype(type)::value>>>(launch, *p);
            });
        }
    });
}
