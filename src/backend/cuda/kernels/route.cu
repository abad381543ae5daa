#include "backend/cuda/kernels/choose.cuh"
#include "backend/cuda/kernels/route.h"

constexpr int SORT_WARPS = 32, LONE_TOKENS = 64;
static_assert(LONE_TOKENS * MAX_TOP_K <= 32 * SORT_WARPS);

/* One warp: turns each expert's count into its first row, and writes the runs if in the first block. */
DEVICE void lay_out_runs(const Route &p, int *counts) {
    int lane = threadIdx.x % 32, rows = 0, runs = 0;
    bool writes = blockIdx.x == 0;
    for (int expert = lane; expert < ROUND_UP(p.expert_count, 32); expert += 32) {
        int count = expert < p.expert_count ? counts[expert] : 0, held = route_held(&p, expert);
        int own_runs = held < 0 ? 0 : CEIL_DIV(count, p.run_rows);
        int row_end = count, run_end = own_runs;
#pragma unroll
        for (int step = 1; step < 32; step *= 2) {
            int more_rows = __shfl_up_sync(ALL_LANES, row_end, step),
                more_runs = __shfl_up_sync(ALL_LANES, run_end, step);
            if (lane >= step) row_end += more_rows, run_end += more_runs;
        }
        int first = rows + row_end - count;
        if (expert < p.expert_count) counts[expert] = first;
        for (int i = 0; writes && i < own_runs; i++)
            p.runs[runs + run_end - own_runs + i] = {held, first + i * p.run_rows,
                                                     min(p.run_rows, count - i * p.run_rows)};
        rows += __shfl_sync(ALL_LANES, row_end, 31), runs += __shfl_sync(ALL_LANES, run_end, 31);
    }
    if (!writes) return;
    for (int i = runs + lane; i < route_max_runs(&p); i += 32) p.runs[i] = {};
    if (lane == 0) *p.used_runs = runs;
}

/* A counting sort, with a thread for each pair. A block counts the other blocks' pairs itself, which is
 * quicker than waiting for them. */
DEVICE void sort_pairs(const Route &p, const int32_t *choices) {
    extern __shared__ int
        counts[]; /* [2 + warps][expert_count]: earlier blocks', later blocks', each warp's */
    int pairs = p.tokens * p.top_k, first = blockIdx.x * blockDim.x, pair = first + threadIdx.x;
    int rows = 2 + CEIL_DIV(min(pairs - first, blockDim.x), 32), lane = threadIdx.x % 32;
    int *earlier = counts, *later = counts + p.expert_count,
        *own = counts + (2 + threadIdx.x / 32) * p.expert_count;
    for (int i = threadIdx.x; i < rows * p.expert_count; i += blockDim.x) counts[i] = 0;
    __syncthreads();
    int expert = pair < pairs ? choices[pair] : -1;
    unsigned alike = __match_any_sync(ALL_LANES, expert);
    int rank = __popc(alike & ((1U << lane) - 1));
    if (expert >= 0 && rank == 0) own[expert] = __popc(alike);
#pragma unroll 8
    for (int i = threadIdx.x; gridDim.x > 1 && i < pairs; i += blockDim.x)
        atomicAdd((i < first ? earlier : later) + choices[i], i != pair);
    __syncthreads();
    /* Each warp's count becomes that of the pairs before it, and `later` that of all. */
    for (int i = threadIdx.x; i < p.expert_count; i += blockDim.x) {
        int before = earlier[i];
        for (int row = 2; row < rows; row++) {
            int count = counts[row * p.expert_count + i];
            counts[row * p.expert_count + i] = before;
            before += count;
        }
        later[i] += before;
    }
    __syncthreads();
    if (threadIdx.x < 32) lay_out_runs(p, later);
    __syncthreads();
    if (expert < 0) return;
    int place = later[expert] + own[expert] + rank;
    p.places[pair] = route_held(&p, expert) < 0 ? -1 : place;
    p.x_rows[place] = pair / p.top_k;
}

/* A warp for each token at a time. A lone block keeps the choices to itself, and sorts them too. */
template <int EACH> static __global__ __launch_bounds__(1024) void choose_experts(const Route p) {
    __shared__ int32_t own_choices[LONE_TOKENS * MAX_TOP_K];
    release_successor();
    Chooser<EACH> chooser(p);
    int lane = threadIdx.x % 32;
    int32_t *choices = gridDim.x == 1 ? own_choices : p.choices;
    await_inputs();
    for (int token = (blockIdx.x * blockDim.x + threadIdx.x) / 32; token < p.tokens;
         token += gridDim.x * blockDim.x / 32) {
        chooser.load(p, token);
        Choice own = chooser.choose(p);
        if (lane < p.top_k)
            choices[token * p.top_k + lane] = own.expert, p.weights[token * p.top_k + lane] = own.weight;
    }
    if (gridDim.x == 1) sort_pairs(p, own_choices);
}

static __global__ __launch_bounds__(1024) void sort_choices(const Route p) {
    enter_kernel();
    sort_pairs(p, p.choices);
}

void launch_route(const Gpu *gpu, const Route *p) {
    bool lone = p->tokens <= LONE_TOKENS;
    int warps = lone ? MIN(p->tokens, SORT_WARPS) : 8,
        bytes = (MIN(p->tokens, SORT_WARPS) + 2) * p->expert_count * sizeof(int);
    with_chooser(p, [&](auto each) {
        launch(gpu, choose_experts<each.value>, lone ? 1 : CEIL_DIV(p->tokens, warps), 32 * warps,
               lone ? bytes : 0, *p);
    });
    if (!lone)
        launch(gpu, sort_choices, CEIL_DIV(p->tokens * p->top_k, 32 * SORT_WARPS), 32 * SORT_WARPS, bytes,
               *p);
}
