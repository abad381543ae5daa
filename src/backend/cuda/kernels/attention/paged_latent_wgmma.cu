/* PagedAttention over latents on Hopper, for 64 queries in a block. Their results alone fill two warpgroups'
 * registers, so the warpgroups have different jobs. The first holds the queries in its registers, and
 * computes the scores and the softmax. The other two each multiply the probabilities by half of the values'
 * columns.
 *
 * A stage is one page. Once its scores are done, the probabilities take the place of its rotary keys. They
 * are handed over only when the next stage's scores are nearly issued, so that the tensor cores work on the
 * values during that stage's softmax.
 *
 * Blocks would read L2 faster than it can deliver, so two of them share each stage by multicast. */
#include "backend/cuda/kernels/attention/paged_tma.cuh"
#include "backend/cuda/kernels/attention/softmax.cuh"

template <PagedTileId ID> struct LatentShape {
    static constexpr PagedTile TILE = PAGED_TILES[ID];
    static constexpr int KEY = TILE.key_dim;
    static constexpr int VALUE = TILE.value_dim;
    static constexpr int QUERIES = TILE.queries;
    static constexpr int POSITIONS = TILE.positions;
    static constexpr int STAGES = TILE.stages;
    static constexpr bool PAIR = TILE.pair;
    static constexpr int THREADS = 32 * TILE.warps;

    static constexpr int PIECES = KEY / 64;
    static constexpr int PIECE_BYTES = POSITIONS * 128;
    static constexpr int ROTARY_AT = VALUE / 64 * PIECE_BYTES; /* in a stage */
    static constexpr int STAGE_BYTES = PIECES * PIECE_BYTES;

    /* After the ring: the queries' rotary ends and the 16 columns before them, for which registers have no
     * room; each stage's rescale factors; and the mbarriers. In the end the softmax's sums replace the
     * queries. */
    static constexpr int ROTARY_QUERIES_AT = STAGES * STAGE_BYTES;
    static constexpr int LAST_STEP_AT = ROTARY_QUERIES_AT + PIECE_BYTES;
    static constexpr int FACTORS_AT = LAST_STEP_AT + 64 * 16 * 2;
    static constexpr int MBARRIERS_AT = FACTORS_AT + STAGES * 64 * 4;
    static constexpr int SUMS_AT = ROTARY_QUERIES_AT;
    static_assert(MBARRIERS_AT + STAGES * 32 <= paged_shared_bytes(TILE) && POSITIONS == KV_PAGE_TOKENS);
};

#if HOPPER_CODE
/* A cursor in the ring. The queries pass through its first slot, so stage 0 takes the second. */
template <typename S> struct Slot {
    uint32_t base;
    int index = 1;
    int parity = 0; /* of the lap */

    __device__ __forceinline__ uint32_t address() const { return base + index * S::STAGE_BYTES; }
    /* Its phase ends when the page has landed. */
    __device__ __forceinline__ uint32_t full() const { return base + S::MBARRIERS_AT + 32 * index; }
    /* Its phase ends when the probabilities and the rescale factors are written. */
    __device__ __forceinline__ uint32_t scored() const { return full() + 8; }
    /* Its phase ends when eight warps of each block have called release. */
    __device__ __forceinline__ uint32_t empty() const { return full() + 16; }

    __device__ __forceinline__ void release(int lanes) const {
        mbarrier_arrive_if(threadIdx.x % 32 < lanes, empty());
        if (S::PAIR) mbarrier_arrive_at_peer_if(threadIdx.x % 32 < lanes, empty());
    }
    __device__ __forceinline__ void advance() { advance_in_ring<S::STAGES>(index, parity); }
};

/* A value for each of a lane's two queries, in an array of 64. */
DEVICE float2 *query_pair(uint32_t address) {
    return (float2 *)__cvta_shared_to_generic(address) + threadIdx.x % 128 / 4;
}

/* The first of a lane's two queries, in the tile. */
template <typename S> DEVICE int own_query() {
    return (S::PAIR ? blockIdx.x * 64 : 0) + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
}

/* The first warpgroup's whole life. */
template <typename S> DEVICE void compute_probabilities(const PagedAttention &p, uint32_t base) {
    constexpr int STEPS = S::VALUE / 16;
    constexpr int HANDOVER_STEP = STEPS - 5;
    int lane = threadIdx.x % 32;
    int row = threadIdx.x / 32 * 16;
    BlockWork work(p, 0);
    BlockStages<S::POSITIONS> stages(p, work);
    PageMask mask(p, work.tile, own_query<S>());

    /* Prologue: the queries, with the PDL wait. */
    copy_queries<S::PIECES>(p, work, own_query<S>() - lane / 4, row, [&](int piece) {
        return base + (piece < S::PIECES - 1 ? piece * S::PIECE_BYTES : S::ROTARY_QUERIES_AT);
    });
    uint32_t q[STEPS][4];
    load_operands(q, base + row * 128, S::PIECE_BYTES);
    stmatrix(base + S::LAST_STEP_AT + (row / 8 + lane / 8 % 2) * 256 + lane / 16 * 128 + lane % 8 * 16,
             q[STEPS - 1]);
    Slot<S> queries = {.base = base, .index = 0};
    mbarrier_arrive_if(threadIdx.x == 0, queries.full()); /* all its mbarriers count this lap */
    mbarrier_arrive_if(true, queries.scored());
    fence_proxy_async();
    named_barrier(1, 128); /* the queries in shared memory are written, and the first slot is read */
    queries.release(2);

    /* Main loop. */
    OnlineSoftmax softmax;
    Slot<S> slot = {.base = base};
    uint32_t previous_scored = 0;
    float scores[S::POSITIONS / 8][4];
#pragma unroll 1
    for (int stage = 0; stage < stages.count; stage++, slot.advance()) {
        uint32_t keys = swizzled_descriptor(slot.address());
        uint32_t rotary_q = swizzled_descriptor(base + S::ROTARY_QUERIES_AT);
        mbarrier_wait(slot.full(), slot.parity);
        wgmma_fence();
        wgmma<false, false>(scores, rotary_q, keys + S::ROTARY_AT / 16);
#pragma unroll
        for (int i = 1; i < 4; i++) wgmma(scores, rotary_q + 2 * i, keys + S::ROTARY_AT / 16 + 2 * i);
        auto keys_of = [&](int step) { return keys + step / 4 * S::PIECE_BYTES / 16 + step % 4 * 2; };
        wgmma<false, true, COMPACT_DESCRIPTOR_HIGH>(scores, compact_descriptor(base + S::LAST_STEP_AT),
                                                    keys_of(STEPS - 1));
#pragma unroll
        for (int i = 0; i < STEPS - 1; i++) {
            if (i == HANDOVER_STEP) mbarrier_arrive_if(stage > 0, previous_scored);
            wgmma(scores, q[i], keys_of(i));
        }
        wgmma_commit();
        wgmma_wait<0>();
        fence_registers(scores);

        mask.apply(p, stages.visible, stages.first_position(stage), scores);
        softmax.update(scores, p.score_scale * (float)M_LOG2E);
        named_barrier(1, 128); /* no warp still reads the rotary keys */
#pragma unroll
        for (int i = 0; i < S::POSITIONS / 16; i++) {
            uint32_t a[4];
            accumulators_operand(scores, i, a);
            stmatrix(operand_address(slot.address() + S::ROTARY_AT + row * 128, i), a);
        }
        if (lane % 4 == 0)
            *query_pair(base + S::FACTORS_AT + slot.index * 64 * 4) = {softmax.rescale_factors[0],
                                                                       softmax.rescale_factors[1]};
        fence_proxy_async();
        previous_scored = slot.scored();
    }

    /* Epilogue: the sums go with the last stage. */
    float sums[2] = {warp_reduce<4>(softmax.running_sum[0], Add()),
                     warp_reduce<4>(softmax.running_sum[1], Add())};
    if (lane % 4 == 0) *query_pair(base + S::SUMS_AT) = {sums[0], sums[1]};
    mbarrier_arrive_if(true, previous_scored);
    BlockWork again(p, 0);
#pragma unroll
    for (int which = 0, index = own_query<S>(); which < 2; which++, index += 8)
        if (lane % 4 == 0) find_result<S>(p, again, index).write_lse(softmax.running_max[which], sums[which]);
}

/* Loads the block's pages. A whole warp calls it. In a pair, each block loads every other piece for both. */
template <typename S> struct PageLoader : PageCursor {
    using PageCursor::PageCursor;

    /* Stages come in order, and their slots must be empty. */
    __device__ __forceinline__ void load(const PagedAttention &p, const CUtensorMap *map, int stage,
                                         const Slot<S> &slot) {
        int first = stages.first_position(stage);
        if (stage >= stages.count) return;
        if (first + S::POSITIONS > first_new) pdl_wait();
        TensorIndex at = {.plane = warp_uniform(page) * planes_per_page<S::KEY>(p.cache),
                          .row = warp_uniform(-zero_rows(stages.visible, first))};
        if (elect_one()) {
            mbarrier_arrive_expect_tx(slot.full(), S::STAGE_BYTES);
#pragma unroll 1
            for (int piece = S::PAIR ? blockIdx.x : 0; piece < S::PIECES; piece += 1 + S::PAIR) {
                at.col = 64 * piece;
                tma_load_3d<S::PAIR>(slot.address() + piece * S::PIECE_BYTES, map, at, slot.full(),
                                     cache_policy(p.read_once));
            }
        }
        __syncwarp();
        page = page_of(stage + 1);
    }
};

/* The whole life of the other two warpgroups. A producer warpgroup would take registers that the others need,
 * so the first of these warps also refills each slot that it has finished with. Its waits are guarded, and
 * every other wait in the block ends if they do. */
template <typename S>
DEVICE void accumulate_values(const PagedAttention &p, const CUtensorMap *map, uint32_t base) {
    int first_dim = warp_uniform(threadIdx.x / 128 - 1) * S::VALUE / 2;
    bool loads = warp_uniform(threadIdx.x / 32) == 4;
    PageLoader<S> loader(p, BlockWork(p, 0));
    int count = warp_uniform(loader.stages.count);

    /* Prologue: fill the ring. */
    Slot<S> slot = {.base = base};
    if (loads) {
        Slot<S> next = slot;
#pragma unroll 1
        for (int stage = 0; stage < S::STAGES; stage++, next.advance()) {
            if (next.index == 0) mbarrier_wait_guarded(next.empty(), 0, p.guard);
            loader.load(p, map, stage, next);
        }
    }

    /* Main loop. */
    float acc[S::VALUE / 16][4] = {};
#pragma unroll 1
    for (int stage = 0; stage < count; stage++, slot.advance()) {
        uint32_t probabilities = swizzled_descriptor(slot.address() + S::ROTARY_AT);
        uint32_t values =
            transposed_descriptor(slot.address() + first_dim / 64 * S::PIECE_BYTES, S::PIECE_BYTES);
        mbarrier_wait_guarded(slot.scored(), slot.parity, p.guard);
        float2 factors = *query_pair(base + S::FACTORS_AT + slot.index * 64 * 4);
        OnlineSoftmax softmax = {.rescale_factors = {factors.x, factors.y}};
        if (softmax.must_rescale()) softmax.rescale(acc);
        fence_registers(acc);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < S::POSITIONS / 16; i++)
            wgmma<true>(acc, probabilities + 2 * i, values + i * 16 * 128 / 16);
        wgmma_commit();
        wgmma_wait<0>();
        fence_registers(acc);

        /* Every arrival is waited for, so none can reach a peer that has exited. */
        if (stage + S::STAGES >= count) continue;
        slot.release(1);
        if (loads) {
            mbarrier_wait_guarded(slot.empty(), slot.parity, p.guard);
            loader.load(p, map, stage + S::STAGES, slot);
        }
    }

    /* Epilogue. The first warpgroup's PDL wait came before the probabilities. */
    BlockWork work(p, 0);
    float2 sums = *query_pair(base + S::SUMS_AT);
#pragma unroll
    for (int which = 0, index = own_query<S>(); which < 2; which++, index += 8)
        find_result<S>(p, work, index).write_values(p, first_dim, which, acc, which ? sums.y : sums.x);
}
#endif

template <typename S>
static __global__ void __launch_bounds__(S::THREADS, 1)
    paged_latent_wgmma(const __grid_constant__ PagedAttention p, const __grid_constant__ CUtensorMap map) {
#if HOPPER_CODE
    extern __shared__ __align__(1024) uint8_t operands[];
    pdl_launch_dependents();
    if (!warp_uniform(BlockStages<S::POSITIONS>(p, BlockWork(p, 0)).count)) return;
    uint32_t base = shared_address(operands);
    if (threadIdx.x < S::STAGES) {
        Slot<S> slot = {.base = base, .index = (int)threadIdx.x};
        mbarrier_init(slot.full(), 1);
        mbarrier_init(slot.scored(), 128);
        mbarrier_init(slot.empty(), S::PAIR ? 16 : 8);
        fence_proxy_async();
    }
    __syncthreads();             /* the mbarriers are initialized */
    if (S::PAIR) cluster_sync(); /* and the peer's too */

    /* A wgmma's operands start at register 24, and the last two are reserved, so each has just enough. */
    if (warp_uniform(threadIdx.x / 128) == 0) {
        setmaxnreg_inc<184>();
        compute_probabilities<S>(p, base);
    } else {
        setmaxnreg_dec<160>();
        accumulate_values<S>(p, &map, base);
    }

#endif
}

void launch_paged_latent_wgmma(const Launch *launch, const PagedAttention *p) {
    if (PAGED_TILES[p->tile].codes) return launch_paged_latent_codes(launch, p);
    CUtensorMap map = make_cache_map(p->cache);
    if (p->tile == PAGED_LATENT_64_WGMMA)
        launch_kernel<paged_latent_wgmma<LatentShape<PAGED_LATENT_64_WGMMA>>>(launch, *p, map);
    else
        launch_kernel<paged_latent_wgmma<LatentShape<PAGED_LATENT_128_WGMMA>>>(launch, *p, map);
}
