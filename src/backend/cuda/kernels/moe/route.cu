#include "backend/cuda/kernels/moe/route.h"
#include "backend/cuda/kernels/moe/top_k.cuh"

constexpr int ONE_BLOCK_PAIRS = (int)ONE_BLOCK_ROUTE_TOKENS * MAX_TOP_K;
static_assert(ONE_BLOCK_PAIRS <= 32 * SORT_WARPS);

/* One warp: turns each expert's count into its first row, and writes the runs if in the first block. */
DEVICE void lay_out_runs(const Route &p, int *counts) {
    int lane = threadIdx.x % 32;
    int rows = 0; /* these two of the experts so far */
    int runs = 0;
    bool writes = blockIdx.x == 0;
    for (int expert = lane; expert < ROUND_UP(p.expert_count, 32); expert += 32) {
        int count = expert < p.expert_count ? counts[expert] : 0;
        int resident = route_resident(&p, expert);
        int own_runs = resident < 0 ? 0 : CEIL_DIV(count, p.run_rows);

        /* Prefix sums over these 32 experts. */
        int row_end = count;
        int run_end = own_runs;
#pragma unroll
        for (int step = 1; step < 32; step *= 2) {
            int more_rows = __shfl_up_sync(ALL_LANES, row_end, step);
            int more_runs = __shfl_up_sync(ALL_LANES, run_end, step);
            if (lane >= step) {
                row_end += more_rows;
                run_end += more_runs;
            }
        }

        int first = rows + row_end - count;
        if (expert < p.expert_count) counts[expert] = first;
        for (int i = 0; writes && i < own_runs; i++)
            p.runs[runs + run_end - own_runs + i] = {.expert = resident,
                                                     .first = first + i * p.run_rows,
                                                     .count = min(p.run_rows, count - i * p.run_rows)};
        rows += __shfl_sync(ALL_LANES, row_end, 31);
        runs += __shfl_sync(ALL_LANES, run_end, 31);
    }
    if (!writes) return;
    for (int i = runs + lane; i < route_max_runs(&p); i += 32) p.runs[i] = {};
    if (lane == 0) *p.used_runs = runs;
}

/* A counting sort, with a thread for each pair. A block counts the other blocks' pairs itself, which is
 * quicker than waiting for them. */
DEVICE void counting_sort(const Route &p, const int32_t *top_k_ids) {
    /* Histograms, [2 + warps][expert_count]: earlier blocks', later blocks', and each warp's. */
    extern __shared__ int counts[];
    int pairs = p.tokens * p.top_k;
    int first = blockIdx.x * blockDim.x;
    int pair = first + threadIdx.x;
    int rows = 2 + CEIL_DIV(min(pairs - first, blockDim.x), 32);
    int lane = threadIdx.x % 32;
    int *earlier = counts;
    int *later = counts + p.expert_count;
    int *own = counts + (2 + threadIdx.x / 32) * p.expert_count;
    for (int i = threadIdx.x; i < rows * p.expert_count; i += blockDim.x) counts[i] = 0;
    __syncthreads(); /* the histograms are cleared, and a lone block's top_k_ids are written */

    /* Count. `rank` is the pair's number among its warp's pairs for the same expert. */
    int expert = pair < pairs ? top_k_ids[pair] : -1;
    unsigned same_expert = __match_any_sync(ALL_LANES, expert);
    int rank = __popc(same_expert & ((1U << lane) - 1));
    if (expert >= 0 && rank == 0) own[expert] = __popc(same_expert);
#pragma unroll 8
    for (int i = threadIdx.x; gridDim.x > 1 && i < pairs; i += blockDim.x)
        atomicAdd((i < first ? earlier : later) + top_k_ids[i], i != pair);
    __syncthreads(); /* the histograms are complete */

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
    __syncthreads(); /* `later` has every expert's total */
    if (threadIdx.x < 32) lay_out_runs(p, later);
    __syncthreads(); /* `later` has every expert's first row */

    /* Scatter. */
    if (expert < 0) return;
    int sorted_row = later[expert] + own[expert] + rank;
    p.sorted_rows[pair] = route_resident(&p, expert) < 0 ? -1 : sorted_row;
    p.x_rows[sorted_row] = pair / p.top_k;
}

/* A warp for each token at a time. A lone block keeps the top-k ids in shared memory, and sorts them too.
 * Before the PDL wait it reads only the bias. */
template <int PER_LANE> static __global__ void __launch_bounds__(1024) route_top_k(const Route p) {
    __shared__ int32_t shared_top_k_ids[ONE_BLOCK_PAIRS];
    pdl_launch_dependents();
    Router<PER_LANE> router(p);
    int lane = threadIdx.x % 32;
    int32_t *top_k_ids = gridDim.x == 1 ? shared_top_k_ids : p.top_k_ids;
    pdl_wait();
    for (int token = (blockIdx.x * blockDim.x + threadIdx.x) / 32; token < p.tokens;
         token += gridDim.x * blockDim.x / 32) {
        router.load(p, token);
        RoutedExpert own = router.top_k(p);
        if (lane < p.top_k) {
            top_k_ids[token * p.top_k + lane] = own.expert;
            p.top_k_weights[token * p.top_k + lane] = own.weight;
        }
    }
    if (gridDim.x == 1) counting_sort(p, shared_top_k_ids);
}

static __global__ void __launch_bounds__(1024) sort_pairs(const Route p) {
    pdl_launch_and_wait();
    counting_sort(p, p.top_k_ids);
}

void launch_top_k(const Launch *launch, const Route *p) {
    with_experts_per_lane(p, [&](auto per_lane) { launch_kernel<route_top_k<per_lane.value>>(launch, *p); });
}

void launch_sort_pairs(const Launch *launch, const Route *p) { launch_kernel<sort_pairs>(launch, *p); }
