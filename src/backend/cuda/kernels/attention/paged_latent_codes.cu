/* PagedAttention over 8-bit latents on Hopper, for any number of queries. Shared memory is too slow to widen
 * the codes into, so the records are wgmma's A operand, which comes from registers, and the queries lie along
 * N.
 *
 * A stage is one page. The first warpgroup computes its scores and probabilities, which take the place of its
 * rotary keys. The other two each multiply half of the values' columns by those, a stage behind. */
#include "backend/cuda/kernels/attention/paged_codes.cuh"
#include "backend/cuda/kernels/attention/paged_tma.cuh"
#include "backend/cuda/kernels/common/hopper.cuh"

template <PagedTileId ID, CacheType TYPE_> struct LatentCodeShape : CodeFactors<TYPE_> {
    static constexpr PagedTile TILE = PAGED_TILES[ID];
    static constexpr int KEY = TILE.key_dim;
    static constexpr int VALUE = TILE.value_dim;
    static constexpr int QUERIES = TILE.queries;
    static constexpr int QUERY_TILES = QUERIES / 8;
    static constexpr int POSITIONS = TILE.positions;
    static constexpr int STAGES = TILE.stages;
    static constexpr int THREADS = 32 * TILE.warps;
    static constexpr int VALUE_TILES = VALUE / 2 / 64; /* of a value warp, 16 dimensions each */

    /* A stage has swizzled pieces of 128 codes a record, and the queries pieces of 64 values. */
    static constexpr int PIECES = CEIL_DIV(KEY, 128);
    static constexpr int PIECE_BYTES = POSITIONS * 128;
    static constexpr int ROTARY_AT = VALUE / 128 * PIECE_BYTES;
    static constexpr int STAGE_BYTES = PIECES * PIECE_BYTES;
    static constexpr int QUERIES_AT = STAGES * STAGE_BYTES;
    static constexpr int QUERY_PIECE_BYTES = QUERIES * 128;
    static constexpr int EXCHANGE_AT = QUERIES_AT + KEY / 64 * QUERY_PIECE_BYTES;

    struct __align__(16) Exchange {
        struct __align__(16) {
            uint32_t scales[POSITIONS];
            float rescale_factors[QUERIES];
            int rescales;    /* whether those are there */
            uint64_t full;   /* its phase ends when the page has landed */
            uint64_t scored; /* and this one when the probabilities are written */
            uint64_t empty;  /* and this one when all value warps have used them */
        }
        slots[STAGES];
        float by_warp[4][QUERIES]; /* each score warp's maxima, and in the end its sums */
        QueryResult results[QUERIES];
    };
    static_assert(EXCHANGE_AT + sizeof(Exchange) <= paged_shared_bytes(TILE) && POSITIONS == KV_PAGE_TOKENS);
};

#if HOPPER_CODE
// clang-format off
#define ACC_3(i) ACC_2(i), ACC_1(i + 2)
#define ACC_5(i) ACC_4(i), ACC_1(i + 4)
#define NAMES_3 NAMES_2 ", %8, %9, %10, %11"
#define NAMES_5 NAMES_4 ", %16, %17, %18, %19"
DEFINE_WGMMA(3, 24, "{%12, %13, %14, %15}, %16, %17, 1, 1, %18")
DEFINE_WGMMA(5, 40, "{%20, %21, %22, %23}, %24, %25, 1, 1, %26")
// clang-format on

/* A cursor in the ring. */
template <typename S> struct Slot {
    uint8_t *shared;
    int index = 0;
    int parity = 0; /* of the lap */

    __device__ __forceinline__ auto &exchange() const {
        return *(typename S::Exchange *)(shared + S::EXCHANGE_AT);
    }
    __device__ __forceinline__ auto &own() const { return exchange().slots[index]; }
    __device__ __forceinline__ uint32_t address() const {
        return shared_address(shared) + index * S::STAGE_BYTES;
    }
    __device__ __forceinline__ uint32_t full() const { return shared_address(&own().full); }
    __device__ __forceinline__ uint32_t scored() const { return shared_address(&own().scored); }
    __device__ __forceinline__ uint32_t empty() const { return shared_address(&own().empty); }
    __device__ __forceinline__ void advance() { advance_in_ring<S::STAGES>(index, parity); }
};

/* Loads the block's pages, by a whole warp. Records that no query sees come too, since no code widens to a
 * NaN. */
template <typename S> struct PageLoader : PageCursor {
    using PageCursor::PageCursor;
    static_assert(S::POSITIONS == KV_PAGE_TOKENS);

    /* Stages come in order, and their slots must be empty. */
    __device__ __forceinline__ void load(const PagedAttention &p, const CUtensorMap *map, int stage,
                                         const Slot<S> &slot) {
        constexpr int SCALE_BYTES = S::TYPE == CACHE_INT8 ? sizeof slot.own().scales : 0;
        if (stages.first_position(stage) + S::POSITIONS > first_new) pdl_wait();
        int plane = warp_uniform(page);
        if (elect_one()) {
            uint64_t policy = cache_policy(p.read_once);
            mbarrier_arrive_expect_tx(slot.full(), S::STAGE_BYTES + SCALE_BYTES);
#pragma unroll
            for (int piece = 0; piece < S::PIECES; piece++)
                tma_load_3d<false>(slot.address() + piece * S::PIECE_BYTES, map,
                                   {.plane = plane, .row = 0, .col = 64 * piece}, slot.full(), policy);
            if (SCALE_BYTES)
                cp_async_bulk(shared_address(slot.own().scales), scales_at(p.cache, plane, 0, 0), SCALE_BYTES,
                              slot.full(), policy);
        }
        __syncwarp();
        page = page_of(stage + 1);
    }
};

/* The whole block calls it, and does the PDL wait. A thread takes runs of 16 dimensions, of which lane t of a
 * quad will hold the codes 4t to 4t + 3. */
template <typename S> DEVICE void stage_queries(const PagedAttention &p, const BlockWork &work, uint8_t *to) {
    constexpr int QUERY_RUNS = S::KEY / 16;
    constexpr int COUNT = CEIL_DIV(S::QUERIES * QUERY_RUNS, S::THREADS);
    auto number = [](int i) { return min((int)threadIdx.x + i * S::THREADS, S::QUERIES * QUERY_RUNS - 1); };
    const uint4 *from[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        from[i] =
            (const uint4 *)Query(p, work.tile, 0, number(i) / QUERY_RUNS).in(p) + number(i) % QUERY_RUNS * 2;
        asm volatile("" : "+l"(from[i])); /* keeps the address arithmetic before the wait */
    }
    pdl_wait();
    uint4 runs[COUNT][2];
#pragma unroll
    for (int i = 0; i < 2 * COUNT; i++) runs[i / 2][i % 2] = __ldca(from[i / 2] + i % 2);
#pragma unroll
    for (int i = 0; i < COUNT && threadIdx.x + i * S::THREADS < S::QUERIES * QUERY_RUNS; i++) {
        int query = number(i) / QUERY_RUNS;
        int run = number(i) % QUERY_RUNS;
        int at = run / 4 * S::QUERY_PIECE_BYTES + query * 128 + ((run % 4 * 2) ^ (query % 8)) * 16;
        auto [low, high] = runs[i];
        *(uint4 *)(to + at) = {S::enlarge(low.x), S::enlarge(low.z), S::enlarge(high.x), S::enlarge(high.z)};
        *(uint4 *)(to + (at ^ 16)) = {S::enlarge(low.y), S::enlarge(low.w), S::enlarge(high.y),
                                      S::enlarge(high.w)};
    }
    fence_proxy_async();
}

/* Returns whether any thread of the first warpgroup says so, once all have come. */
DEVICE bool score_warps_vote(bool own) {
    int any;
    asm volatile(
        "{ .reg .pred p, q; setp.ne.u32 p, %1, 0; barrier.red.or.pred q, 1, 128, p; selp.u32 %0, 1, 0, q; }"
        : "=r"(any)
        : "r"((int)own)
        : "memory");
    return any;
}

/* Over the eight lanes that have the same queries. */
template <typename Combine> DEVICE float reduce_positions(float value, Combine combine) {
#pragma unroll
    for (int lanes = 4; lanes < 32; lanes *= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, lanes));
    return value;
}

/* The first warpgroup's state. A lane has two positions of a stage, for a quarter of the queries.
 *
 * A query's scores lie in all four warps, so their maximum is dear. It is only found when some score has
 * risen far above the one in use. Any value near it serves the softmax as well. */
template <typename S> struct ScoreWarp {
    static constexpr int OWN = 2 * S::QUERY_TILES;
    static constexpr float SLACK = 8;                       /* in base 2 */
    int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; /* the lane's first position in a stage */
    float scale;
    float scores[S::QUERY_TILES][4] = {};
    float offsets[OWN]; /* the maxima in use, less HALF_SHIFT */
    float sums[OWN] = {};

    __device__ __forceinline__ explicit ScoreWarp(const PagedAttention &p)
        : scale(p.score_scale * (float)M_LOG2E * S::HALF_FACTOR) {
#pragma unroll
        for (float &offset : offsets) offset = -1e30F;
    }

    __device__ __forceinline__ float &score(int query, int half) {
        return scores[query / 2][query % 2 + 2 * half];
    }

    /* K Q^T, by batches of 64 dimensions. `scales` are those of the lane's records. */
    __device__ __forceinline__ void multiply(const Slot<S> &slot, const uint32_t (&scales)[2]) {
        int lane = threadIdx.x % 32;
        uint32_t keys =
            slot.address() + (threadIdx.x / 32 * 16 + lane % 16) * 128 + ((lane / 16) ^ (lane % 8)) * 16;
        uint32_t queries = swizzled_descriptor(shared_address(slot.shared) + S::QUERIES_AT);
        uint32_t a[2][4][4];
#pragma unroll
        for (int batch = 0; batch < S::KEY / 64; batch++) {
            bool rotary = 64 * batch >= S::VALUE;
            Widener<S::TYPE> wideners[2] = {Widener<S::TYPE>(scale_pair(scales[0], scales[0], rotary)),
                                            Widener<S::TYPE>(scale_pair(scales[1], scales[1], rotary))};
            uint32_t codes[2][4];
#pragma unroll
            for (int i = 0; i < 2; i++)
                ldmatrix(codes[i], (keys ^ (batch % 2 * 64 + 32 * i)) + batch / 2 * S::PIECE_BYTES);
            if (batch >= 2) wgmma_wait<1>();
#pragma unroll
            for (int step = 0; step < 4; step++)
                widen_keys(wideners, codes[step / 2] + step % 2 * 2, a[batch % 2][step]);
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < 4; step++) {
                uint32_t b = queries + batch * S::QUERY_PIECE_BYTES / 16 + 2 * step;
                if (batch == 0 && step == 0)
                    wgmma<false, false>(scores, a[0][0], b);
                else
                    wgmma(scores, a[batch % 2][step], b);
            }
            wgmma_commit();
        }
        wgmma_wait<0>();
        fence_registers(scores);
    }

    /* For a stage that starts at position `first`. */
    __device__ __forceinline__ void mask(const PagedAttention &p, const QueryTile &tile, int first) {
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            Query query(p, tile, 0, own_query(i));
#pragma unroll
            for (int half = 0; half < 2; half++)
                if (!query.sees(p, first + row + 8 * half)) score(i, half) = -INFINITY;
        }
    }

    /* After it, no warp still reads the stage's rotary keys. */
    __device__ __forceinline__ void update_offsets(const Slot<S> &slot) {
        bool risen = false;
#pragma unroll
        for (int i = 0; i < OWN; i++)
            risen |= fmaxf(score(i, 0), score(i, 1)) * scale - offsets[i] > S::HALF_SHIFT + SLACK;
        risen = score_warps_vote(risen);
        if (threadIdx.x == 0) slot.own().rescales = risen;
        if (!warp_uniform(risen)) return;

        auto &maxima = slot.exchange().by_warp;
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            float peak = reduce_positions(fmaxf(score(i, 0), score(i, 1)), Max());
            if (threadIdx.x % 32 < 4) maxima[threadIdx.x / 32][own_query(i)] = peak;
        }
        score_warps_vote(false); /* all maxima are written */
#pragma unroll
        for (int i = 0; i < OWN; i++) {
            int query = own_query(i);
            float peak =
                fmaxf(fmaxf(maxima[0][query], maxima[1][query]), fmaxf(maxima[2][query], maxima[3][query]));
            float offset = fmaxf(offsets[i], peak * scale - S::HALF_SHIFT);
            float factor = exp2_approx(offsets[i] - offset);
            offsets[i] = offset;
            sums[i] *= factor;
            if (threadIdx.x < 4) slot.own().rescale_factors[query] = factor;
        }
    }

    /* As a B operand. They take on the latents' scales, which spares the value warps those. */
    __device__ __forceinline__ void write_probabilities(const Slot<S> &slot, const uint32_t (&scales)[2]) {
        int lane = threadIdx.x % 32;
        uint32_t to = slot.address() + S::ROTARY_AT + lane % 8 * 128 +
                      ((threadIdx.x / 32 * 2 + lane / 8 % 2) ^ (lane % 8)) * 16;
#pragma unroll
        for (int tile = 0; tile < S::QUERY_TILES; tile++) {
            float values[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                values[i] = exp2_approx(scores[tile][i] * scale - offsets[2 * tile + i % 2]);
                sums[2 * tile + i % 2] += values[i];
                if (S::TYPE == CACHE_INT8) values[i] *= low_half(scales[i / 2]);
            }
            asm volatile(
                "stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(to + tile * 8 * 128),
                "r"(to_bf16x2(values[0], values[1])), "r"(to_bf16x2(values[2], values[3]))
                : "memory");
        }
        fence_proxy_async();
    }
};

template <typename S> DEVICE float total_of(const typename S::Exchange &exchange, int query) {
    const auto &sums = exchange.by_warp;
    return sums[0][query] + sums[1][query] + sums[2][query] + sums[3][query];
}

/* The first warpgroup's whole life. */
template <typename S> DEVICE void compute_probabilities(const PagedAttention &p, Slot<S> slot) {
    BlockWork work(p, 0);
    BlockStages<S::POSITIONS> stages(p, work);
    VisibleRange visible = stages.visible;
    int first_query = Query(p, work.tile, 0, 0).position;
    int count = warp_uniform(stages.count);
    ScoreWarp<S> warp(p);
#pragma unroll 1
    for (int stage = 0;; stage++, slot.advance()) {
        int first = stages.first_position(stage);
        mbarrier_wait(slot.full(), slot.parity);
        uint32_t scales[2] = {};
#pragma unroll
        for (int half = 0, row = warp.row; half < 2 && S::TYPE == CACHE_INT8; half++, row += 8)
            if (first + row >= visible.low && first + row <= visible.high)
                scales[half] = slot.own().scales[row];
        warp.multiply(slot, scales);
        if (warp_uniform(first + S::POSITIONS > first_query ||
                         (p.window && first <= visible.high - p.window)))
            warp.mask(p, work.tile, first);
        warp.update_offsets(slot);
        warp.write_probabilities(slot, scales);
        if (stage == count - 1) break;
        mbarrier_arrive_if(true, slot.scored());
    }

    /* Epilogue: the sums go with the last stage. */
    auto &exchange = slot.exchange();
    score_warps_vote(false); /* no warp still reads the maxima */
#pragma unroll
    for (int i = 0; i < warp.OWN; i++) {
        float sum = reduce_positions(warp.sums[i], Add());
        if (threadIdx.x % 32 < 4) exchange.by_warp[threadIdx.x / 32][own_query(i)] = sum;
    }
    mbarrier_arrive_if(true, slot.scored());
    score_warps_vote(false); /* all sums are written */
#pragma unroll
    for (int i = 0; i < warp.OWN && threadIdx.x < 4; i++)
        exchange.results[own_query(i)].write_lse(warp.offsets[i], total_of<S>(exchange, own_query(i)));
}

/* Adds V^T P^T for a stage, by batches of 16 positions and two tiles. */
template <typename S>
DEVICE void multiply_values(const Slot<S> &slot, int first_dim,
                            float (&acc)[S::VALUE_TILES][S::QUERY_TILES][4]) {
    int lane = threadIdx.x % 32;
    uint32_t values = slot.address() + first_dim / 128 * S::PIECE_BYTES + lane % 16 * 128 +
                      ((first_dim % 128 / 16 + lane / 16) ^ (lane % 8)) * 16;
    uint32_t probabilities = swizzled_descriptor(slot.address() + S::ROTARY_AT);
    Widener<S::TYPE> unscaled(pow2_bf16x2(0, 0));
    uint32_t a[2][2][4];
    static_assert(S::VALUE_TILES == 4);
#pragma unroll
    for (int batch = 0; batch < 2 * S::POSITIONS / 16; batch++) {
        int step = batch / 2;
        int pair = batch % 2;
        uint32_t codes[4];
        ldmatrix_trans(codes, (values ^ (32 * pair)) + step * 16 * 128);
        if (batch >= 2) wgmma_wait<1>();
#pragma unroll
        for (int i = 0; i < 2; i++) widen_values({unscaled, unscaled}, codes + 2 * i, a[pair][i]);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2; i++) wgmma(acc[2 * pair + i], a[pair][i], probabilities + 2 * step);
        wgmma_commit();
    }
    wgmma_wait<0>();
#pragma unroll
    for (auto &tile : acc) fence_registers(tile);
}

/* The whole life of the other two warpgroups. The first of these warps also refills each slot that all have
 * finished with. Their waits are guarded, and every other wait in the block ends if they do. */
template <typename S>
DEVICE void accumulate_values(const PagedAttention &p, const CUtensorMap *map, PageLoader<S> &loader,
                              Slot<S> slot) {
    int warp = warp_uniform(threadIdx.x / 32) - 4;
    int first_dim = warp * S::VALUE_TILES * 16;
    int count = warp_uniform(loader.stages.count);
    float acc[S::VALUE_TILES][S::QUERY_TILES][4] = {};
#pragma unroll 1
    for (int stage = 0; stage < count; stage++, slot.advance()) {
        mbarrier_wait_guarded(slot.scored(), slot.parity, p.guard);
        if (warp_uniform(slot.own().rescales)) {
#pragma unroll
            for (int i = 0; i < 4 * S::QUERY_TILES; i++) {
                float factor = slot.own().rescale_factors[own_query(i / 4 * 2 + i % 2)];
#pragma unroll
                for (auto &tile : acc) tile[i / 4][i % 4] *= factor;
            }
        }
#pragma unroll
        for (auto &tile : acc) fence_registers(tile);
        multiply_values(slot, first_dim, acc);

        if (stage + S::STAGES >= count) continue;
        mbarrier_arrive_if(threadIdx.x % 32 == 0, slot.empty());
        if (warp == 0) {
            mbarrier_wait_guarded(slot.empty(), slot.parity, p.guard);
            loader.load(p, map, stage + S::STAGES, slot);
        }
    }

    /* Epilogue. */
    const auto &exchange = slot.exchange();
#pragma unroll
    for (int i = 0; i < 2 * S::QUERY_TILES; i++)
        S::write_values(exchange.results[own_query(i)], total_of<S>(exchange, own_query(i)), first_dim, i,
                        acc);
}
#endif

template <typename S>
static __global__ void __launch_bounds__(S::THREADS, 1)
    paged_latent_codes(const __grid_constant__ PagedAttention p, const __grid_constant__ CUtensorMap map) {
#if HOPPER_CODE
    extern __shared__ __align__(1024) uint8_t shared[];
    pdl_launch_dependents();
    BlockWork work(p, 0);
    PageLoader<S> loader(p, work);
    int count = warp_uniform(loader.stages.count);
    if (!count) return;

    /* Prologue: one warp fills the ring, and then all bring the queries. */
    Slot<S> slot = {.shared = shared};
    if (warp_uniform(threadIdx.x / 32) == 4) {
        if (threadIdx.x % 32 < S::STAGES) {
            Slot<S> own = {.shared = shared, .index = (int)threadIdx.x % 32};
            mbarrier_init(own.full(), 1);
            mbarrier_init(own.scored(), 128);
            mbarrier_init(own.empty(), 8);
            fence_proxy_async();
        }
        __syncwarp(); /* the mbarriers are initialized */
        Slot<S> next = slot;
#pragma unroll 1
        for (int stage = 0; stage < min(count, S::STAGES); stage++, next.advance())
            loader.load(p, &map, stage, next);
    }
    if (threadIdx.x < S::QUERIES) slot.exchange().results[threadIdx.x] = find_result<S>(p, work, threadIdx.x);
    stage_queries<S>(p, work, shared + S::QUERIES_AT);
    __syncthreads(); /* the queries are written, and the mbarriers initialized */

    if (warp_uniform(threadIdx.x / 128) == 0) {
        setmaxnreg_dec<152>();
        compute_probabilities(p, slot);
    } else {
        setmaxnreg_inc<176>();
        accumulate_values(p, &map, loader, slot);
    }
#endif
}

void launch_paged_latent_codes(const Launch *launch, const PagedAttention *p) {
    constexpr cuuint64_t MAX_PAGES = 1 << 26; /* more than any GPU's memory holds */
    cuuint64_t record_bytes = p->cache.record_values;
    cuuint64_t sizes[3] = {record_bytes / sizeof(Bf16), KV_PAGE_TOKENS, MAX_PAGES}; /* in pairs of codes */
    cuuint64_t strides[2] = {record_bytes, p->cache.page_step};
    CUtensorMap map = encode_tensor_map(p->cache.records, 3, sizes, strides, KV_PAGE_TOKENS);
    with_index<COUNT_OF(PAGED_TILES)>(p->tile, [&](auto index) {
        constexpr PagedTileId ID = (PagedTileId) decltype(index)::value;
        constexpr PagedTile TILE = PAGED_TILES[ID];
        if constexpr (TILE.codes && TILE.wgmma && TILE.key_dim != TILE.value_dim) {
            with_code_type(p->cache, [&](auto type) {
                launch_kernel<paged_latent_codes<LatentCodeShape<ID, decltype(type)::value>>>(launch, *p,
                                                                                              map);
            });
        }
    });
}
