#include "backend/cuda/kernels/direct_experts.h"

#include "backend/cuda/kernels/choose.cuh"
#include "backend/cuda/kernels/matmul_tile.cuh"
#include "backend/cuda/kernels/stage.cuh"
#include "backend/cuda/kernels/strip.cuh"

constexpr int MOST_UP_WARPS = 12, MOST_DOWN_STRIPS = 8, FEW_EXPERTS = 64;
constexpr int SHARED_WARPS = 4, ROUTED_WARPS = 8, MOST_DOWN_WARPS = SHARED_WARPS + ROUTED_WARPS;

DEVICE Packed find_expert(const ExpertSet &set, int expert) {
    if (!set.step) return set.table[expert];
    Packed found = set.first;
    found.tiles += expert * set.step;
    return found;
}

/* Another rank's expert becomes this one's first, without weight. Skipping it would slow every choice. */
DEVICE Choice held_choice(const Route &p, Choice choice) {
    choice.expert = route_held(&p, choice.expert);
    return choice.expert < 0 ? Choice{} : choice;
}

/* The grid is (blocks, tokens), and a team of warps shares a strip of a chosen expert. The successor is
 * released only once the logits, and any choices, are written, so that it may read them before its wait. */
template <int EACH>
static __global__ __launch_bounds__(32 * MOST_UP_WARPS, 2) void experts_up(const DirectExperts p, int team,
                                                                           bool writes_choices) {
    extern __shared__ __align__(128) uint8_t rings[];
    __shared__ Squares squares;
    __shared__ int experts[MAX_TOP_K];
    int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32, warps = blockDim.x / 32,
        token = blockIdx.y;
    int strips = CEIL_DIV(2 * p.inner, STRIP_ROWS), col_blocks = CEIL_DIV(p.hidden, TILE_COLS);
    int item = (blockIdx.x * warps + warp) / team, member = warp % team;
    int choice = min(item / strips, p.route.top_k - 1), strip = item % strips, row = strip * 8 + lane;
    bool idle = item >= strips * p.route.top_k;
    int begin = col_blocks * member / team, end = idle ? begin : col_blocks * (member + 1) / team;
    uint8_t *ring = rings + warp * MATVEC_RING;
    const void *blank = make_blank();

    Chooser<EACH> chooser(p.route);
    Bf16 *x = (Bf16 *)(rings + warps * MATVEC_RING);
    auto await_logits = [&] {
        await_inputs();
        if (warp == 0) chooser.load(p.route, token);
    };
    auto await_x = [&] {
        if (!p.x_ready) await_logits();
    };
    if (p.norm.weight)
        stage_normed(x, 0, token, 1, p.hidden, p.norm, &squares, await_x);
    else
        stage_rows(
            x, 0, 1, 0, col_blocks * TILE_COLS, p.hidden, [&](int) { return p.x + (size_t)token * p.hidden; },
            await_x);
    if (p.x_ready) await_logits();
    Choice own = {};
    if (warp == 0) own = held_choice(p.route, chooser.choose(p.route));
    if (threadIdx.x < p.route.top_k) experts[lane] = own.expert;
    __syncthreads();
    if (writes_choices && blockIdx.x == gridDim.x - 1) {
        if (threadIdx.x < p.route.top_k) {
            p.route.choices[token * p.route.top_k + lane] = own.expert;
            p.route.weights[token * p.route.top_k + lane] = own.weight;
            __threadfence();
        }
        __syncthreads();
    }
    /* Starting the stream can stall for a trip to memory, which the successor's launch need not wait for. */
    release_successor();
    StripStream<MATVEC_RING> stream;
    stream.start(ring, find_expert(p.up, experts[choice]), col_blocks, strip, begin, end);

    float sum[4] = {}, factor = p.norm.weight ? squares.factors(p.norm, 1, p.hidden).x : 1;
    stream.template finish<1>(x + begin * TILE_COLS, 0, 1, blank, sum);
    __syncwarp();
    if (lane % 4 == 0) ((float2 *)ring)[lane / 4] = {sum[0] * factor, sum[2] * factor};
    __syncthreads();
    if (member || idle || lane >= 8 || row >= p.inner) return;
    float gate = 0, up = 0;
#pragma unroll 2
    for (int i = 0; i < team; i++) {
        float2 part = ((float2 *)(ring + i * MATVEC_RING))[lane];
        gate += part.x, up += part.y;
    }
    p.between[((size_t)token * p.route.top_k + choice) * p.inner + row] = narrow(silu(gate) * up);
}

DEVICE Choice read_choice(const Route &p, int token, int index) {
    return {__ldcg(p.choices + token * p.top_k + index), __ldcg(p.weights + token * p.top_k + index)};
}

DEVICE Choice choose_again(const Route &p, int token, int index) {
    Chooser<FEW_EXPERTS / 32> chooser(p);
    chooser.load(p, token);
    Choice own = held_choice(p, chooser.choose(p));
    return {__shfl_sync(ALL_LANES, own.expert, index), __shfl_sync(ALL_LANES, own.weight, index)};
}

/* The grid is (blocks, tokens), and a block takes some strips. Its first warps divide the shared expert's
 * columns among them, and then a team those of each chosen one. */
struct DownGrid {
    int shared_team, routed_team, strips;
};

template <bool CHOOSES>
static __global__ __launch_bounds__(32 * MOST_DOWN_WARPS, 2) void experts_down(const DirectExperts p,
                                                                               const DownGrid grid) {
    extern __shared__ __align__(128) uint8_t rings[];
    release_successor();
    const void *blank = make_blank();
    __syncthreads();
    int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32, warps = blockDim.x / 32;
    int token = blockIdx.y, strip = blockIdx.x * grid.strips, col_blocks = CEIL_DIV(p.inner, TILE_COLS);
    int strips = min(grid.strips, CEIL_DIV(p.hidden, STRIP_ROWS) - strip);
    int input = p.route.top_k, team = grid.shared_team, member = warp;
    Packed weights = p.shared;
    const Bf16 *from = p.shared_between + (size_t)token * p.inner;
    float weight = 1;
    if (warp >= grid.shared_team) {
        team = grid.routed_team, input = (warp - grid.shared_team) / team,
        member = (warp - grid.shared_team) % team;
        Choice choice = CHOOSES ? choose_again(p.route, token, input) : read_choice(p.route, token, input);
        weights = find_expert(p.down, choice.expert), weight = choice.weight;
        from = p.between + ((size_t)token * p.route.top_k + input) * p.inner;
    }
    int begin = col_blocks * member / team, end = col_blocks * (member + 1) / team;
    StripStream<MATVEC_RING, true> stream;
    stream.start(rings + warp * MATVEC_RING, weights, col_blocks, strip, begin, end, strips);

    float2 *parts = (float2 *)(rings + warps * MATVEC_RING);
    Bf16 *x = (Bf16 *)(parts + grid.strips * warps * 8) + input * col_blocks * TILE_COLS;
    asm volatile("" : "+l"(from));
    await_inputs();
    stage_values(x, from, begin * TILE_COLS + 8 * lane, 8 * 32, end * TILE_COLS, p.inner);
    __syncwarp();
#pragma unroll 1
    for (int i = 0; i < strips; i++) {
        float sum[4] = {};
        stream.finish<1>(x + begin * TILE_COLS, 0, 1, blank, sum);
        if (lane % 4 == 0)
            parts[(warp * grid.strips + i) * 8 + lane / 4] = {weight * sum[0], weight * sum[2]};
    }
    __syncthreads();
    int row = strip * STRIP_ROWS + 2 * threadIdx.x;
    if (threadIdx.x >= 8 * strips || row >= p.hidden) return;
    float2 total = {};
#pragma unroll 4
    for (int i = 0; i < warps; i++) {
        float2 part = parts[i * grid.strips * 8 + threadIdx.x];
        total.x += part.x, total.y += part.y;
    }
    add_pair(p.residual + (size_t)token * p.hidden + row, total.x, total.y);
}

static int up_bytes(int warps, int hidden) {
    return warps * MATVEC_RING + ROUND_UP(hidden, TILE_COLS) * sizeof(Bf16);
}

static int down_bytes(int warps, int strips, int top_k, int inner) {
    return warps * (MATVEC_RING + strips * 8 * sizeof(float2)) +
           (top_k + 1) * ROUND_UP(inner, TILE_COLS) * sizeof(Bf16);
}

bool direct_experts_fit(int hidden, int inner, int top_k) {
    return top_k <= ROUTED_WARPS &&
           MAX(up_bytes(MOST_UP_WARPS, hidden),
               down_bytes(MOST_DOWN_WARPS, MOST_DOWN_STRIPS, top_k, inner)) <= MATVEC_SHARED_BYTES;
}

/* Where a block for each processor suffices, it asks for over half the shared memory. Otherwise blocks
 * that start early would pile up on the processors that fall free first. */
template <int EACH> static void launch_up(const Gpu *gpu, const DirectExperts *p, bool writes_choices) {
    int tokens = p->route.tokens, strips = CEIL_DIV(2 * p->inner, STRIP_ROWS) * p->route.top_k;
    int blocks = MAX(1, gpu->processors / tokens), own = CEIL_DIV(strips, blocks),
        least_bytes = over_half_shared(gpu);
    if (own > MOST_UP_WARPS) own = MOST_UP_WARPS, blocks = CEIL_DIV(strips, own), least_bytes = 0;
    int team = MIN(MOST_UP_WARPS / own, CEIL_DIV(p->hidden, TILE_COLS)), warps = own * team;
    launch(gpu, experts_up<EACH>, dim3(blocks, tokens), 32 * warps,
           MAX(least_bytes, up_bytes(warps, p->hidden)), *p, team, writes_choices);
}

static void launch_down(const Gpu *gpu, const DirectExperts *p, bool chooses) {
    int top_k = p->route.top_k, strips = CEIL_DIV(p->hidden, STRIP_ROWS), tokens = p->route.tokens;
    DownGrid grid = {p->shared_between ? SHARED_WARPS : 0, ROUTED_WARPS / top_k,
                     MIN(MOST_DOWN_STRIPS, CEIL_DIV(strips, gpu->processors))};
    int warps = grid.shared_team + top_k * grid.routed_team;
    launch(gpu, chooses ? experts_down<true> : experts_down<false>,
           dim3(CEIL_DIV(strips, grid.strips), tokens), 32 * warps,
           down_bytes(warps, grid.strips, top_k, p->inner), *p, grid);
}

void launch_direct_experts(const Gpu *gpu, const DirectExperts *p) {
    /* Where the choice is cheap, the second kernel makes it again rather than wait for it to be written. */
    bool again = p->route.tokens == 1 && p->route.expert_count <= FEW_EXPERTS;
    with_chooser(&p->route, [&](auto each) { launch_up<each.value>(gpu, p, !again); });
    launch_down(gpu, p, again);
}
