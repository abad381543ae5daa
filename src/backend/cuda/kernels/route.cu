#include "backend/cuda/kernels/choose.cuh"
#include "backend/cuda/kernels/route.h"

constexpr int SORT_WARPS = 32, LONE_TOKENS = 64;

/* One warp: turns each expert's count into its first row, and writes the runs. */
DEVICE void lay_out_runs(const Route &p, int *counts) {
    int lane = threadIdx.x % 32, rows = 0, runs = 0;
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
        for (int i = 0; i < own_runs; i++)
            p.runs[runs + run_end - own_runs + i] = {held, first + i * p.run_rows,
                                                     min(p.run_rows, count - i * p.run_rows)};
        rows += __shfl_sync(ALL_LANES, row_end, 31), runs += __shfl_sync(ALL_LANES, run_end, 31);
    }
    for (int i = runs + lane; i < route_max_runs(&p); i += 32) p.runs[i] = {};
    if (lane == 0) *p.used_runs = runs;
}

/* One block: a counting sort in which each warp has a stretch of the pairs and its own counts. */
DEVICE void sort_pairs(const Route &p, const int32_t *choices) {
    extern __shared__ int counts[]; /* [warps + 1][expert_count]; the last row is for all warps */
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32, pairs = p.tokens * p.chosen;
    int stretch = ROUND_UP(CEIL_DIV(pairs, blockDim.x / 32), 32), warps = CEIL_DIV(pairs, stretch);
    int *own = counts + warp * p.expert_count, *all = counts + warps * p.expert_count;
    int end = min(pairs, (warp + 1) * stretch);
    for (int i = threadIdx.x; i < warps * p.expert_count; i += blockDim.x) counts[i] = 0;
    __syncthreads();
    for (int pair = warp * stretch + lane; pair < end; pair += 32) atomicAdd(own + choices[pair], 1);
    __syncthreads();
    for (int expert = threadIdx.x; expert < p.expert_count; expert += blockDim.x) {
        int before = 0;
        for (int w = 0; w < warps; w++) {
            int count = counts[w * p.expert_count + expert];
            counts[w * p.expert_count + expert] = before;
            before += count;
        }
        all[expert] = before;
    }
    __syncthreads();
    if (warp == 0) lay_out_runs(p, all);
    __syncthreads();
    for (int pair = warp * stretch + lane; pair - lane < end; pair += 32) {
        int expert = pair < end ? choices[pair] : -1;
        unsigned alike = __match_any_sync(ALL_LANES, expert);
        int rank = __popc(alike & ((1U << lane) - 1));
        if (pair < end) {
            int place = all[expert] + own[expert] + rank;
            p.places[pair] = route_held(&p, expert) < 0 ? -1 : place;
            p.x_rows[place] = pair / p.chosen;
        }
        __syncwarp();
        if (pair < end && rank == 0) own[expert] += __popc(alike);
        __syncwarp();
    }
}

/* A warp for each token at a time. A lone block keeps the choices to itself, and sorts them too. */
template <int EACH> static __global__ __launch_bounds__(1024) void choose_experts(const Route p) {
    __shared__ int32_t own_choices[LONE_TOKENS * MAX_CHOSEN_EXPERTS];
    release_successor();
    Chooser<EACH> chooser(p);
    int lane = threadIdx.x % 32;
    int32_t *choices = gridDim.x == 1 ? own_choices : p.choices;
    await_inputs();
    for (int token = (blockIdx.x * blockDim.x + threadIdx.x) / 32; token < p.tokens;
         token += gridDim.x * blockDim.x / 32) {
        chooser.load(p, token);
        Choice own = chooser.choose(p);
        if (lane < p.chosen)
            choices[token * p.chosen + lane] = own.expert, p.weights[token * p.chosen + lane] = own.weight;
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
        bytes = (MIN(p->tokens, SORT_WARPS) + 1) * p->expert_count * sizeof(int);
    with_chooser(p, [&](auto each) {
        launch(gpu, choose_experts<each.value>, lone ? 1 : CEIL_DIV(p->tokens, warps), 32 * warps,
               lone ? bytes : 0, *p);
    });
    if (!lone) launch(gpu, sort_choices, 1, 32 * SORT_WARPS, bytes, *p);
}
