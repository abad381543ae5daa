#include "backend/cuda/kernels/moe/direct.h"

#include "backend/cuda/kernels/attention/kv_prefetch.cuh"
#include "backend/cuda/kernels/gemm/epilogue.cuh"
#include "backend/cuda/kernels/gemm/stage.cuh"
#include "backend/cuda/kernels/gemm/strip.cuh"
#include "backend/cuda/kernels/moe/notice.cuh"
#include "backend/cuda/kernels/moe/top_k.cuh"

DEVICE TiledMatrix find_expert(const ExpertSet &set, int expert) {
    if (!set.step) return set.table[expert];
    TiledMatrix found = set.first;
    found.tiles += expert * set.step;
    return found;
}

/* A warp's part of the first kernel, whose grid is (blocks, tokens): a team of warps shares a strip of one of
 * the top-k experts. */
struct UpWarp {
    const DirectMoe &p;
    int team, warp, lane, token, col_blocks;
    int member, top_k_index, strip, begin, end;
    bool idle;
    uint8_t *ring;
    Bf16 *x;
    const void *zero_row;
    StripStream<STRIP_RING_BYTES> stream;

    /* Finds the warp's strip and columns. */
    __device__ __forceinline__ UpWarp(const DirectMoe &moe, int team_warps) : p(moe), team(team_warps) {
        extern __shared__ __align__(128) uint8_t rings[];
        int warps = blockDim.x / 32;
        int strips = CEIL_DIV(2 * p.inner, STRIP_ROWS);
        warp = warp_uniform(threadIdx.x / 32);
        lane = threadIdx.x % 32;
        token = blockIdx.y;
        col_blocks = CEIL_DIV(p.hidden, TILE_COLS);
        int item = (blockIdx.x * warps + warp) / team;
        member = warp % team;
        top_k_index = min(item / strips, p.route.top_k - 1);
        strip = item % strips;
        idle = item >= strips * p.route.top_k;
        begin = col_blocks * member / team;
        end = idle ? begin : col_blocks * (member + 1) / team;
        ring = rings + warp * STRIP_RING_BYTES;
        x = (Bf16 *)(rings + warps * STRIP_RING_BYTES);
        zero_row = make_zeros();
    }

    /* The whole block calls it. wait() returns once x exists. */
    template <typename Wait> __device__ __forceinline__ void stage_x(SumsOfSquares *squares, Wait wait) {
        if (p.norm.weight)
            stage_normed(x, 0, token, 1, p.hidden, p.norm, squares, wait);
        else
            stage_rows(
                x, 0, 1, 0, col_blocks * TILE_COLS, p.hidden,
                [&](int) { return p.x + (size_t)token * p.hidden; }, wait);
    }

    __device__ __forceinline__ void start(TiledMatrix weights) {
        stream.start(ring, weights, col_blocks, strip, begin, end);
    }

    /* The main loop. It leaves the warp's partial sums in its ring. */
    __device__ __forceinline__ void multiply(const SumsOfSquares &squares) {
        float acc[4] = {};
        float factor = p.norm.weight ? squares.factors(p.norm, 1, p.hidden).x : 1;
        stream.template multiply_next<1>(x + begin * TILE_COLS, 0, 1, zero_row, acc);
        __syncwarp(); /* no lane still reads the ring */
        if (lane % 4 == 0) ((float2 *)ring)[lane / 4] = {acc[0] * factor, acc[2] * factor};
    }

    /* The teams deal out the expert's down matrix. Half of it is what the memory can bring between the two
     * kernels. */
    __device__ __forceinline__ void prefetch_down(int expert) const {
        if (lane || member || idle) return;
        TiledMatrix down = find_expert(p.down, expert);
        int tiles = CEIL_DIV(p.hidden, TILE_ROWS) * CEIL_DIV(p.inner, TILE_COLS);
        int bytes = tiles * down.tile_bytes / CEIL_DIV(2 * p.inner, STRIP_ROWS) / 128 * 128;
        prefetch_l2(down.tiles + strip * bytes, bytes / 2);
    }

    /* The whole block calls it. The team's first warp adds up the partial sums, and applies SiLU. */
    __device__ __forceinline__ void finish() const {
        int row = strip * 8 + lane; /* a strip has 8 pairs of gate and up rows */
        __syncthreads();            /* all partial sums are written */
        if (member || idle || lane >= 8 || row >= p.inner) return;
        float gate = 0;
        float up = 0;
#pragma unroll 2
        for (int i = 0; i < team; i++) {
            float2 partial = ((float2 *)(ring + i * STRIP_RING_BYTES))[lane];
            gate += partial.x;
            up += partial.y;
        }
        if (p.limit > 0) {
            gate = fminf(gate, p.limit);
            up = fminf(fmaxf(up, -p.limit), p.limit);
        }
        p.activations[((size_t)token * p.route.top_k + top_k_index) * p.inner + row] =
            to_bf16(silu(gate) * up);
    }
};

/* Before the PDL wait it reads the router's bias, the norm's weights, what prefetch_kv does, and x if
 * p.x_ready. The PDL trigger comes only once the logits, and any top-k ids, are written, so that the next
 * kernel may read them before its wait. */
template <int PER_LANE>
static __global__ void __launch_bounds__(32 * MAX_UP_WARPS, DIRECT_BLOCKS_PER_SM)
    direct_up(const DirectMoe p, int team, bool writes_top_k, bool prefetches_down,
              const KvPrefetch next_attention) {
    __shared__ SumsOfSquares squares;
    __shared__ int experts[MAX_TOP_K];
    UpWarp own(p, team);
    int warp = own.warp;
    int lane = own.lane;
    int token = own.token;

    /* Stage x, with the PDL wait before or after. */
    Router<PER_LANE> router(p.route);
    auto wait_for_logits = [&] {
        if (threadIdx.x == blockDim.x - 1) prefetch_kv(next_attention);
        pdl_wait();
        if (warp == 0) router.load(p.route, token);
    };
    own.stage_x(&squares, [&] {
        if (!p.x_ready) wait_for_logits();
    });
    if (p.x_ready) wait_for_logits();

    /* The first warp finds the top-k. */
    int expert = 0;
    if (warp == 0) {
        expert = router.top_k(p.route);
        if (lane < p.route.top_k) experts[lane] = to_resident(p.route, {.expert = expert}).expert;
    }
    __syncthreads(); /* `experts`, x, its sums of squares and the zeros are written */
    writes_top_k &= blockIdx.x == gridDim.x - 1;
    if (writes_top_k) {
        if (threadIdx.x < p.route.top_k) {
            p.route.top_k_ids[token * p.route.top_k + lane] = experts[lane];
            __threadfence();
        }
        __syncthreads(); /* no thread of this block triggers before the ids are visible */
    }

    /* Starting the stream can stall for a trip to memory, which the next launch need not wait for. */
    pdl_launch_dependents();
    own.start(find_expert(p.up, experts[own.top_k_index]));
    if (writes_top_k && warp == 0) {
        RoutedExpert routed =
            to_resident(p.route, {.expert = expert, .weight = router.weight(p.route, expert)});
        if (lane < p.route.top_k) p.route.top_k_weights[token * p.route.top_k + lane] = routed.weight;
    }
    own.multiply(squares);
    if (prefetches_down) own.prefetch_down(experts[own.top_k_index]);
    own.finish();
}

/* Each lane polls its notice until all lanes' are `ready`. Past its patience, it waits for the whole fetch.
 */
template <typename Ready>
DEVICE ExpertNotice await_notice(const FetchedExperts &fetched, int index, Ready ready) {
    constexpr int PATIENCE = 1 << 16;
    for (int i = 0; fetched.polls && i < PATIENCE; i++) {
        ExpertNotice notice = load_notice(fetched.board.notices + index);
        if (__all_sync(ALL_LANES, ready(notice))) return notice;
    }
    pdl_wait();
    return load_notice(fetched.board.notices + index);
}

/* The same after fetch_experts. Before the PDL wait it also reads the notices, and the weights that they
 * announce. So hits are computed while the misses arrive, and those while their down matrices do. It triggers
 * after that wait. */
static __global__ void __launch_bounds__(32 * MAX_UP_WARPS, DIRECT_BLOCKS_PER_SM)
    direct_up_fetched(const DirectMoe p, int team, const FetchedExperts fetched) {
    static_assert(NOTICE_COUNT == 32);
    __shared__ SumsOfSquares squares;
    __shared__ ExpertNotice notices[NOTICE_COUNT];
    UpWarp own(p, team);
    own.stage_x(&squares, [&] {
        if (!p.x_ready) pdl_wait();
    });
    if (own.warp == 0)
        notices[own.lane] = await_notice(
            fetched, own.lane, [&](ExpertNotice notice) { return notice.layer == fetched.board.layer; });
    __syncthreads(); /* the notices, x, its sums of squares and the zeros are written */

    /* Find the warp's weights. Only their format is taken from the table. */
    int index = own.token * NOTICES_PER_TOKEN + own.top_k_index;
    ExpertNotice notice = notices[index];
    TiledMatrix weights = fetched.alike ? p.up.first : p.up.table[notice.expert];
    if (notice.missed) {
        notice = await_notice(fetched, index, [](ExpertNotice again) {
            __nanosleep(200); /* leaves L2 to the copy */
            return again.place != NOT_ARRIVED;
        });
        __threadfence(); /* the weights are read after their notice */
    }
    weights.tiles = fetched.board.origin + (size_t)notice.place * PLACE_BYTES;
    own.start(weights);

    /* If all hit, the fetch ends at once, and the next kernel gains from an early start. */
    if (__all_sync(ALL_LANES, !notices[own.lane].missed)) {
        pdl_wait();
        pdl_launch_dependents();
    }
    own.multiply(squares);
    pdl_wait();
    pdl_launch_dependents();
    own.finish();
}

/* The last `warps` of the block call it, and one of them finds the top-k again. Returns its entry `index`. */
template <int PER_LANE> DEVICE RoutedExpert repeat_top_k(const Route &p, int token, int index, int warps) {
    __shared__ RoutedExpert found[MAX_TOP_K];
    if (warp_uniform(threadIdx.x / 32) == blockDim.x / 32 - 1) {
        Router<PER_LANE> router(p);
        router.load(p, token);
        int expert = router.top_k(p);
        RoutedExpert own = to_resident(p, {.expert = expert, .weight = router.weight(p, expert)});
        if (threadIdx.x % 32 < p.top_k) found[threadIdx.x % 32] = own;
    }
    named_barrier(1, 32 * warps); /* `found` is written */
    return found[index];
}

/* Before the PDL wait it reads weights, and the top-k ids or else the logits: see direct_up's trigger.
 * PER_LANE is the Router's, or 0 if it reads the top-k. */
template <int PER_LANE>
static __global__ void __launch_bounds__(32 * MAX_DOWN_WARPS, DIRECT_BLOCKS_PER_SM)
    direct_down(const DirectMoe p, const DownGrid grid) {
    extern __shared__ __align__(128) uint8_t rings[];
    pdl_launch_dependents();
    const void *zero_row = make_zeros();
    __syncthreads(); /* the zeros are written */

    /* Prologue: find the warp's expert and columns, and fill its ring. The shared expert's input is last. */
    int warp = warp_uniform(threadIdx.x / 32);
    int lane = threadIdx.x % 32;
    int warps = blockDim.x / 32;
    int token = blockIdx.y;
    int strip = blockIdx.x * grid.strips;
    int col_blocks = CEIL_DIV(p.inner, TILE_COLS);
    int strips = min(grid.strips, CEIL_DIV(p.hidden, STRIP_ROWS) - strip);
    int input = p.route.top_k;
    int team = grid.shared_team;
    int member = warp;
    const Bf16 *from = p.shared_activations + (size_t)token * p.inner;
    TiledMatrix weights = p.shared;
    float weight = 1;
    if (warp >= grid.shared_team) {
        team = grid.routed_team;
        input = (warp - grid.shared_team) / team;
        member = (warp - grid.shared_team) % team;
        RoutedExpert routed;
        if constexpr (PER_LANE)
            routed = repeat_top_k<PER_LANE>(p.route, token, input, warps - grid.shared_team);
        else
            routed = {.expert = __ldcg(p.route.top_k_ids + token * p.route.top_k + input)};
        weights = find_expert(p.down, routed.expert);
        weight = routed.weight;
        from = p.activations + ((size_t)token * p.route.top_k + input) * p.inner;
    }
    int begin = col_blocks * member / team;
    int end = col_blocks * (member + 1) / team;
    StripStream<STRIP_RING_BYTES, true> stream;
    stream.start(rings + warp * STRIP_RING_BYTES, weights, col_blocks, strip, begin, end, strips);

    /* The PDL wait, and then each warp stages its own columns of its input. */
    float2 *partials = (float2 *)(rings + warps * STRIP_RING_BYTES);
    Bf16 *x = (Bf16 *)(partials + grid.strips * warps * 8) + input * col_blocks * TILE_COLS;
    asm volatile("" : "+l"(from)); /* keeps the address arithmetic before the wait */
    pdl_wait();
    if (!PER_LANE && input < p.route.top_k)
        weight = __ldcg(p.route.top_k_weights + token * p.route.top_k + input);
    if (p.shared_gate && input == p.route.top_k)
        weight = __ldcg(p.shared_gate + token * p.route.logit_stride);
    stage_values(x, from, begin * TILE_COLS + 8 * lane, 8 * 32, end * TILE_COLS, p.inner);
    __syncwarp(); /* every lane's columns are written */
    if (p.shared_gate && input == p.route.top_k) weight = sigmoid(weight);

        /* Main loop. */
#pragma unroll 1
    for (int i = 0; i < strips; i++) {
        float acc[4] = {};
        stream.multiply_next<1>(x + begin * TILE_COLS, 0, 1, zero_row, acc);
        if (lane % 4 == 0)
            partials[(warp * grid.strips + i) * 8 + lane / 4] = {weight * acc[0], weight * acc[2]};
    }
    __syncthreads(); /* all partial sums are written */

    /* Reduction over all the experts, and the residual add. A thread takes two rows. */
    int row = strip * STRIP_ROWS + 2 * threadIdx.x;
    if (threadIdx.x >= 8 * strips || row >= p.hidden) return;
    float2 total = {};
#pragma unroll 4
    for (int i = 0; i < warps; i++) {
        float2 partial = partials[i * grid.strips * 8 + threadIdx.x];
        total.x += partial.x;
        total.y += partial.y;
    }
    red_add(p.residual + (size_t)token * p.hidden + row, total.x, total.y);
}

void launch_direct_up(const Launch *launch, const DirectUp *p) {
    if (p->fetched.board.notices)
        return launch_kernel<direct_up_fetched>(launch, p->moe, p->team, p->fetched);
    with_experts_per_lane(&p->moe.route, [&](auto per_lane) {
        launch_kernel<direct_up<per_lane.value>>(launch, p->moe, p->team, p->writes_top_k, p->prefetches_down,
                                                 p->next_attention);
    });
}

void launch_direct_down(const Launch *launch, const DirectDown *p) {
    if (!p->repeats_top_k) return launch_kernel<direct_down<0>>(launch, p->moe, p->grid);
    with_experts_per_lane(&p->moe.route, [&](auto per_lane) {
        launch_kernel<direct_down<per_lane.value>>(launch, p->moe, p->grid);
    });
}
