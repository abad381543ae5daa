#include "backend/cuda/kernels/direct_experts.h"

#include "backend/cuda/kernels/choose.cuh"
#include "backend/cuda/kernels/matmul_tile.cuh"
#include "backend/cuda/kernels/stage.cuh"
#include "backend/cuda/kernels/strip.cuh"

constexpr int UP_WARPS = 8, MOST_DOWN_WARPS = 16;

DEVICE Packed find_expert(const ExpertSet &set, int expert) {
    if (!set.step) return set.table[expert];
    Packed found = set.first;
    found.tiles += expert * set.step;
    return found;
}

/* The grid is (row blocks, the shared expert and then the chosen, tokens). 1 << col_shift warps share a
 * strip. The successor is released only after the wait, so that it may read the logits before its own. */
template <int EACH, int RING_BYTES>
static __global__ __launch_bounds__(32 * UP_WARPS, 3) void experts_up(const DirectExperts p, int col_shift) {
    extern __shared__ __align__(128) uint8_t rings[];
    __shared__ Squares squares;
    int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32, token = blockIdx.z;
    int choice = blockIdx.y - (p.up.shared.tiles != nullptr);
    int strip = (blockIdx.x * UP_WARPS + warp) >> col_shift, col_warp = warp & ((1 << col_shift) - 1);
    int col_blocks = CEIL_DIV(p.hidden, TILE_COLS), begin = col_blocks * col_warp >> col_shift;
    int end = strip * STRIP_ROWS < 2 * p.inner ? col_blocks * (col_warp + 1) >> col_shift : begin;
    const void *blank = make_blank();

    Packed weights = p.up.shared;
    if (choice >= 0) {
        Chooser<EACH> chooser(p.route);
        await_inputs();
        release_successor();
        weights = find_expert(p.up, __shfl_sync(ALL_LANES, chooser.choose(p.route, token).expert, choice));
    }
    StripStream<RING_BYTES> stream;
    stream.start(rings + warp * RING_BYTES, weights, col_blocks, strip, begin, end);

    Bf16 *x = (Bf16 *)(rings + UP_WARPS * RING_BYTES);
    if (p.norm.weight)
        stage_normed(x, 0, token, 1, p.hidden, p.norm, true, &squares);
    else
        stage_rows(x, 0, 1, 0, col_blocks * TILE_COLS, p.hidden, true,
                   [&](int) { return p.x + (size_t)token * p.hidden; });
    __syncthreads();

    float sum[4] = {}, factor = p.norm.weight ? squares.factors(p.norm, p.hidden).x : 1;
    stream.template finish<1>(x + begin * TILE_COLS, 0, 1, blank, sum);
    __syncwarp();
    if (lane % 4 == 0) ((float2 *)(rings + warp * RING_BYTES))[lane / 4] = {sum[0] * factor, sum[2] * factor};
    __syncthreads();
    if (col_warp || lane >= 8 || strip * 8 + lane >= p.inner) return;
    float gate = 0, up = 0;
#pragma unroll 2
    for (int i = 0; i < 1 << col_shift; i++) {
        float2 part = ((float2 *)(rings + (warp + i) * RING_BYTES))[lane];
        gate += part.x, up += part.y;
    }
    p.between[((size_t)token * gridDim.y + blockIdx.y) * p.inner + strip * 8 + lane] =
        narrow(silu(gate) * up);
}

/* The grid is (strips, tokens). The first `shared_warps` divide the shared expert's columns among them, and
 * then `routed_warps` those of each chosen one. */
template <int EACH>
static __global__ __launch_bounds__(32 * MOST_DOWN_WARPS, 2) void experts_down(const DirectExperts p,
                                                                               int shared_warps,
                                                                               int routed_warps) {
    extern __shared__ __align__(128) uint8_t rings[];
    release_successor();
    int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32, token = blockIdx.y,
        warps = blockDim.x / 32;
    int col_blocks = CEIL_DIV(p.inner, TILE_COLS), inputs = p.route.chosen + (shared_warps > 0);
    int input = 0, team = shared_warps, member = warp;
    Packed weights = p.down.shared;
    float weight = 1;
    bool idle = false;
    if (warp >= shared_warps) {
        int choice = (warp - shared_warps) / routed_warps;
        idle = choice >= p.route.chosen, choice = min(choice, p.route.chosen - 1);
        input = choice + (shared_warps > 0), team = routed_warps,
        member = (warp - shared_warps) % routed_warps;
        Choice own = Chooser<EACH>(p.route).choose(p.route, token);
        weights = find_expert(p.down, __shfl_sync(ALL_LANES, own.expert, choice));
        weight = __shfl_sync(ALL_LANES, own.weight, choice);
    }
    int begin = col_blocks * member / team, row = blockIdx.x * STRIP_ROWS + 2 * lane;
    StripStream<MATVEC_RING> stream;
    stream.start(rings + warp * MATVEC_RING, weights, col_blocks, blockIdx.x, begin,
                 idle ? begin : col_blocks * (member + 1) / team);
    const void *blank = make_blank();

    Bf16 *x = (Bf16 *)(rings + warps * MATVEC_RING);
    stage_rows(x, col_blocks * TILE_COLS, inputs, 0, col_blocks * TILE_COLS, p.inner, false,
               [&](int i) { return p.between + ((size_t)token * inputs + i) * p.inner; });
    __syncthreads();

    float sum[4] = {};
    stream.finish<1>(x + (input * col_blocks + begin) * TILE_COLS, 0, 1, blank, sum);
    __syncwarp();
    if (lane % 4 == 0)
        ((float2 *)(rings + warp * MATVEC_RING))[lane / 4] = {weight * sum[0], weight * sum[2]};
    __syncthreads();
    if (threadIdx.x >= 8 || row >= p.hidden) return;
    float2 total = {};
#pragma unroll 4
    for (int i = 0; i < warps; i++) {
        float2 part = ((float2 *)(rings + i * MATVEC_RING))[lane];
        total.x += part.x, total.y += part.y;
    }
    add_pair(p.residual + (size_t)token * p.hidden + row, total.x, total.y);
}

static int shared_bytes(int warps, int ring, int inputs, int width) {
    return warps * ring + inputs * ROUND_UP(width, TILE_COLS) * (int)sizeof(Bf16);
}

static int down_warps(int chosen) { return chosen < 8 ? 8 : MOST_DOWN_WARPS; }

bool direct_experts_fit(int hidden, int inner, int chosen) {
    return chosen < MOST_DOWN_WARPS &&
           shared_bytes(down_warps(chosen), MATVEC_RING, chosen + 1, inner) <= MATVEC_SHARED_BYTES &&
           shared_bytes(UP_WARPS, MATVEC_DEEP_RING, 1, hidden) <= MATVEC_SHARED_BYTES;
}

void launch_direct_experts(const Gpu *gpu, const DirectExperts *p) {
    int shared = p->up.shared.tiles != nullptr, chosen = p->route.chosen, inputs = chosen + shared,
        tokens = p->route.tokens;
    /* Long stretches of k are the most efficient, so it is split only to occupy most processors. */
    int strips = CEIL_DIV(2 * p->inner, STRIP_ROWS), col_shift = 0;
    while (col_shift < 3 && (strips * chosen * tokens << col_shift) < 5 * gpu->processors) col_shift++;
    int blocks = CEIL_DIV(strips << col_shift, UP_WARPS);
    bool deep = shared || tokens > 2;

    /* The warps that the chosen experts leave over take the shared one. */
    int warps = down_warps(chosen), routed_warps = warps / inputs,
        shared_warps = shared * (warps - chosen * routed_warps);
    with_chooser(&p->route, [&](auto each) {
        launch(gpu, deep ? experts_up<each.value, MATVEC_DEEP_RING> : experts_up<each.value, MATVEC_RING>,
               dim3(blocks, inputs, tokens), 32 * UP_WARPS,
               shared_bytes(UP_WARPS, deep ? MATVEC_DEEP_RING : MATVEC_RING, 1, p->hidden), *p, col_shift);
        launch(gpu, experts_down<each.value>, dim3(CEIL_DIV(p->hidden, STRIP_ROWS), tokens), 32 * warps,
               shared_bytes(warps, MATVEC_RING, inputs, p->inner), *p, shared_warps, routed_warps);
    });
}
