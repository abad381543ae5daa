#include "backend/cuda/kernels/direct_experts.h"

#include <initializer_list>

#include "backend/cuda/kernels/choose.cuh"
#include "backend/cuda/kernels/matmul_tile.cuh"
#include "backend/cuda/kernels/stage.cuh"
#include "backend/cuda/kernels/strip.cuh"

constexpr int WARPS = 12;

DEVICE Packed find_expert(const ExpertSet &set, int expert) {
    if (!set.step) return set.table[expert];
    Packed found = set.first;
    found.tiles += expert * set.step;
    return found;
}

/* Each token has blocks for the shared expert, and then for the chosen ones. A team of warps shares a strip.
 */
struct UpGrid {
    int shared_team, routed_team, shared_blocks, token_blocks;
};

/* The successor is released only after the wait, so that it may read the logits before its own. */
template <int EACH, int RING_BYTES>
static __global__ __launch_bounds__(32 * WARPS, 2) void experts_up(const DirectExperts p, const UpGrid grid) {
    extern __shared__ __align__(128) uint8_t rings[];
    __shared__ Squares squares;
    int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    int token = blockIdx.x / grid.token_blocks, block = blockIdx.x % grid.token_blocks;
    if (token >= p.route.tokens) return enter_kernel();
    bool routed = block >= grid.shared_blocks, has_shared = grid.shared_blocks > 0;
    int team = routed ? grid.routed_team : grid.shared_team, member = warp % team;
    int strips = CEIL_DIV(2 * p.inner, STRIP_ROWS), col_blocks = CEIL_DIV(p.hidden, TILE_COLS);
    int item = ((block - routed * grid.shared_blocks) * WARPS + warp) / team;
    int choice = item / strips, strip = item % strips, row = strip * 8 + lane;
    bool idle = choice >= (routed ? p.route.chosen : 1);
    int begin = col_blocks * member / team, end = idle ? begin : col_blocks * (member + 1) / team;
    int input = token * (p.route.chosen + has_shared) + (routed ? has_shared + choice : 0);
    uint8_t *ring = rings + warp * RING_BYTES;
    const void *blank = make_blank();

    StripStream<RING_BYTES> stream;
    Chooser<EACH> chooser(p.route);
    if (!routed) stream.start(ring, p.up.shared, col_blocks, strip, begin, end);
    Bf16 *x = (Bf16 *)(rings + WARPS * RING_BYTES);
    auto load_logits = [&] { chooser.load(p.route, token); };
    if (p.norm.weight)
        stage_normed(x, 0, token, 1, p.hidden, p.norm, &squares, load_logits);
    else
        stage_rows(
            x, 0, 1, 0, col_blocks * TILE_COLS, p.hidden, [&](int) { return p.x + (size_t)token * p.hidden; },
            load_logits);
    __syncthreads();
    if (routed) {
        int expert = __shfl_sync(ALL_LANES, chooser.choose(p.route).expert, choice);
        stream.start(ring, find_expert(p.up, expert), col_blocks, strip, begin, end);
    }
    release_successor();

    float sum[4] = {}, factor = p.norm.weight ? squares.factors(p.norm, 1, p.hidden).x : 1;
    stream.template finish<1>(x + begin * TILE_COLS, 0, 1, blank, sum);
    __syncwarp();
    if (lane % 4 == 0) ((float2 *)ring)[lane / 4] = {sum[0] * factor, sum[2] * factor};
    __syncthreads();
    if (member || idle || lane >= 8 || row >= p.inner) return;
    float gate = 0, up = 0;
#pragma unroll 2
    for (int i = 0; i < team; i++) {
        float2 part = ((float2 *)(ring + i * RING_BYTES))[lane];
        gate += part.x, up += part.y;
    }
    p.between[(size_t)input * p.inner + row] = narrow(silu(gate) * up);
}

/* A block takes some strips for one token. Its first warps divide the shared expert's columns among them, and
 * then a team those of each chosen one. */
struct DownGrid {
    int shared_team, routed_team, strips, token_blocks;
};

template <int EACH, int RING_BYTES>
static __global__ __launch_bounds__(32 * WARPS, 2) void experts_down(const DirectExperts p,
                                                                     const DownGrid grid) {
    extern __shared__ __align__(128) uint8_t rings[];
    release_successor();
    int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
    int token = blockIdx.x / grid.token_blocks, strip = blockIdx.x % grid.token_blocks * grid.strips;
    if (token >= p.route.tokens) return await_inputs();
    int col_blocks = CEIL_DIV(p.inner, TILE_COLS), inputs = p.route.chosen + (grid.shared_team > 0);
    int strips = min(grid.strips, CEIL_DIV(p.hidden, STRIP_ROWS) - strip);
    int input = 0, team = grid.shared_team, member = warp;
    Packed weights = p.down.shared;
    float weight = 1;
    if (warp >= grid.shared_team) {
        int choice = (warp - grid.shared_team) / grid.routed_team;
        input = choice + (grid.shared_team > 0), team = grid.routed_team;
        member = (warp - grid.shared_team) % team;
        Chooser<EACH> chooser(p.route);
        chooser.load(p.route, token);
        Choice own = chooser.choose(p.route);
        weights = find_expert(p.down, __shfl_sync(ALL_LANES, own.expert, choice));
        weight = __shfl_sync(ALL_LANES, own.weight, choice);
    }
    int begin = col_blocks * member / team, end = input < inputs ? col_blocks * (member + 1) / team : begin;
    const void *blank = make_blank();
    __syncthreads();
    StripStream<RING_BYTES, true> stream;
    stream.start(rings + warp * RING_BYTES, weights, col_blocks, strip, begin, end, strips);

    auto parts = (float2(*)[WARPS][8])(rings + WARPS * RING_BYTES);
    Bf16 *x = (Bf16 *)(parts + grid.strips) + min(input, inputs - 1) * col_blocks * TILE_COLS;
    const Bf16 *from = p.between + ((size_t)token * inputs + input) * p.inner;
    asm volatile("" : "+l"(from));
    await_inputs();
    stage_values(x, from, begin * TILE_COLS + 8 * lane, 8 * 32, end * TILE_COLS, p.inner);
    __syncwarp();
#pragma unroll 1
    for (int i = 0; i < strips; i++) {
        float sum[4] = {};
        stream.template finish<1>(x + begin * TILE_COLS, 0, 1, blank, sum);
        if (lane % 4 == 0) parts[i][warp][lane / 4] = {weight * sum[0], weight * sum[2]};
    }
    __syncthreads();
    int row = strip * STRIP_ROWS + 2 * threadIdx.x;
    if (threadIdx.x >= 8 * strips || row >= p.hidden) return;
    float2 total = {};
#pragma unroll
    for (int i = 0; i < WARPS; i++) {
        float2 part = parts[threadIdx.x / 8][i][lane % 8];
        total.x += part.x, total.y += part.y;
    }
    add_pair(p.residual + (size_t)token * p.hidden + row, total.x, total.y);
}

/* The teams that leave the busiest processor the fewest bytes. */
static UpGrid plan_up(const Gpu *gpu, const DirectExperts *p) {
    int strips = CEIL_DIV(2 * p->inner, STRIP_ROWS), least = INT32_MAX;
    UpGrid best = {};
    for (int shared : {1, 2, 3, 4, 6, 12}) {
        for (int routed : {1, 2, 3, 4, 6, 12}) {
            UpGrid grid = {shared, routed, p->up.shared.tiles ? CEIL_DIV(strips * shared, WARPS) : 0};
            grid.token_blocks = grid.shared_blocks + CEIL_DIV(strips * p->route.chosen * routed, WARPS);
            int bytes =
                MAX(p->up.shared.tile_bytes * WARPS / shared, p->up.first.tile_bytes * WARPS / routed) *
                CEIL_DIV(grid.token_blocks * p->route.tokens, gpu->processors);
            /* A processor that takes blocks in turn idles between them. */
            bytes += bytes / 8 * (CEIL_DIV(grid.token_blocks * p->route.tokens, gpu->processors) - 1);
            if (bytes < least) least = bytes, best = grid;
        }
    }
    return best;
}

constexpr int MOST_DOWN_STRIPS = 8;

static DownGrid plan_down(const Gpu *gpu, const DirectExperts *p) {
    int shared = p->down.shared.tiles != nullptr, strips = CEIL_DIV(p->hidden, STRIP_ROWS);
    DownGrid grid = {.routed_team = WARPS / (p->route.chosen + shared)};
    grid.shared_team = shared * (WARPS - p->route.chosen * grid.routed_team);
    grid.strips = MIN(MOST_DOWN_STRIPS, CEIL_DIV(strips, MAX(1, gpu->processors / p->route.tokens)));
    grid.token_blocks = CEIL_DIV(strips, grid.strips);
    return grid;
}

/* Shared memory beside the rings. */
static int up_bytes(int hidden) { return ROUND_UP(hidden, TILE_COLS) * sizeof(Bf16); }
static int down_bytes(int strips, int inputs, int inner) {
    return strips * WARPS * 8 * sizeof(float2) + inputs * ROUND_UP(inner, TILE_COLS) * sizeof(Bf16);
}

bool direct_experts_fit(int hidden, int inner, int chosen) {
    return chosen < WARPS && MAX(up_bytes(hidden), down_bytes(MOST_DOWN_STRIPS, chosen + 1, inner)) <=
                                 MATVEC_SHARED_BYTES - WARPS * MATVEC_RING;
}

template <int EACH, int RING_BYTES> static void launch_both(const Gpu *gpu, const DirectExperts *p) {
    UpGrid up = plan_up(gpu, p);
    DownGrid down = plan_down(gpu, p);
    int tokens = p->route.tokens, inputs = p->route.chosen + (down.shared_team > 0);
    launch_seated(gpu, experts_up<EACH, RING_BYTES>, up.token_blocks * tokens, 32 * WARPS,
                  WARPS * RING_BYTES + up_bytes(p->hidden), *p, up);
    launch_seated(gpu, experts_down<EACH, RING_BYTES>, down.token_blocks * tokens, 32 * WARPS,
                  WARPS * RING_BYTES + down_bytes(down.strips, inputs, p->inner), *p, down);
}

void launch_direct_experts(const Gpu *gpu, const DirectExperts *p) {
    with_chooser(&p->route, [&](auto each) { launch_both<each.value, MATVEC_RING>(gpu, p); });
}
