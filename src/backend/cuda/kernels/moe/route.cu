#include "backend/cuda/kernels/moe/route.h"
#include "backend/cuda/kernels/moe/top_k.cuh"

static_assert(MAX_EXPERTS <= 32 * SORT_WARPS);

/* A counting sort of the pairs by expert. A token takes an expert at most once, so a bitmap of the block's
 * tokens for each expert gives both the counts and each pair's rank. */
struct CountingSort {
    const Route &p;
    int words;
    int *earlier;      /* each expert's pairs in earlier blocks; later, the first row for this block's */
    int *later;        /* and in later blocks */
    uint32_t *bitmaps; /* [words][expert_count] */

    /* The whole block calls it. It touches only shared memory, so it may come before the PDL wait. */
    __device__ __forceinline__ CountingSort(const Route &route)
        : p(route), words(route_sort_words(p.tokens) - 2) {
        extern __shared__ int counts[];
        earlier = counts;
        later = earlier + p.expert_count;
        bitmaps = (uint32_t *)later + p.expert_count;
        for (int i = threadIdx.x; i < (2 + words) * p.expert_count; i += blockDim.x) counts[i] = 0;
        __syncthreads(); /* all is cleared */
    }

    __device__ __forceinline__ void count(int token, int expert) const {
        atomicOr(bitmaps + token % SORT_TOKENS / 32 * p.expert_count + expert, 1U << (token % 32));
    }

    /* The whole block calls it, once all pairs are counted. A thread takes an expert, and the first block
     * writes the runs. */
    __device__ __forceinline__ void lay_out_runs() const {
        __shared__ int2 warp_totals[SORT_WARPS];
        int expert = threadIdx.x;
        int lane = threadIdx.x % 32;
        int warp = threadIdx.x / 32;
        int expert_warps = CEIL_DIV(p.expert_count, 32);
        int resident = route_resident(&p, expert);
        __syncthreads(); /* the counts are complete */

        /* Prefix sums of the rows and the runs, first within each warp. */
        int rows = 0;
        int runs = 0;
        int2 ends = {};
        if (warp < expert_warps) {
            if (expert < p.expert_count) rows = earlier[expert] + later[expert];
            for (int i = 0; i < words && expert < p.expert_count; i++)
                rows += __popc(bitmaps[i * p.expert_count + expert]);
            if (resident >= 0) runs = rows <= p.run_rows ? rows > 0 : CEIL_DIV(rows, p.run_rows);
            ends = {rows, runs};
#pragma unroll
            for (int step = 1; step < 32; step *= 2) {
                int2 more = {__shfl_up_sync(ALL_LANES, ends.x, step),
                             __shfl_up_sync(ALL_LANES, ends.y, step)};
                if (lane >= step) ends = {ends.x + more.x, ends.y + more.y};
            }
            if (lane == 31) warp_totals[warp] = ends;
        }
        __syncthreads(); /* every warp's totals are written */
        int2 totals = lane < expert_warps ? warp_totals[lane] : int2{};
        int first_row = __reduce_add_sync(ALL_LANES, lane < warp ? totals.x : 0) + ends.x - rows;
        int first_run = __reduce_add_sync(ALL_LANES, lane < warp ? totals.y : 0) + ends.y - runs;
        int used_runs = __reduce_add_sync(ALL_LANES, totals.y);
        if (expert < p.expert_count) earlier[expert] += first_row;

        if (blockIdx.x == 0) {
#pragma unroll 1
            for (int i = 0; i < runs; i++)
                p.runs[first_run + i] = {.expert = resident,
                                         .first = first_row + i * p.run_rows,
                                         .count = min(p.run_rows, rows - i * p.run_rows)};
#pragma unroll 1
            for (int i = used_runs + threadIdx.x; i < p.max_runs; i += blockDim.x) p.runs[i] = {};
            if (threadIdx.x == 0) *p.used_runs = used_runs;
        }
        __syncthreads(); /* `earlier` has the first rows */
    }

    __device__ __forceinline__ void scatter(int pair, int token, int expert) const {
        int word = token % SORT_TOKENS / 32;
        int row =
            earlier[expert] + __popc(bitmaps[word * p.expert_count + expert] & ((1U << (token % 32)) - 1));
#pragma unroll 1
        for (int i = 0; i < word; i++) row += __popc(bitmaps[i * p.expert_count + expert]);
        p.sorted_rows[pair] = route_resident(&p, expert) < 0 ? -1 : row;
        p.x_rows[row] = token;
    }
};

/* A warp for each token, and a lane for each of its pairs. Before the PDL wait it reads only the bias and the
 * rows. */
template <int PER_LANE, bool SORTS>
static __global__ void __launch_bounds__(1024) route_top_k(const __grid_constant__ Route p) {
    pdl_launch_dependents();
    int token = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    int pair = token * p.top_k + threadIdx.x % 32;
    bool has_pair = token < p.tokens && threadIdx.x % 32 < p.top_k;
    bool pads = p.rows && token < p.tokens && p.rows[token].slot == p.spare_slot;
    Router<PER_LANE> router(p);
    auto find_expert = [&] {
        pdl_wait();
        if (token >= p.tokens) return 0;
        router.load(p, pads ? 0 : token);
        int expert = router.top_k(p);
        float weight = router.weight(p, expert);
        if (has_pair) p.top_k_weights[pair] = weight;
        return expert;
    };
    if constexpr (SORTS) {
        CountingSort sort(p);
        int expert = find_expert();
        if (has_pair) sort.count(token, expert);
        sort.lay_out_runs();
        if (has_pair) sort.scatter(pair, token, expert);
    } else {
        int expert = find_expert();
        if (has_pair) p.top_k_ids[pair] = expert;
    }
}

/* A block counts the other blocks' pairs itself, which is quicker than waiting for them. */
static __global__ void __launch_bounds__(32 * SORT_WARPS) sort_pairs(const __grid_constant__ Route p) {
    constexpr int OWN = SORT_TOKENS * MAX_TOP_K / (32 * SORT_WARPS); /* pairs of a thread, at most */
    pdl_launch_dependents();
    CountingSort sort(p);
    int pairs = p.tokens * p.top_k;
    int first = blockIdx.x * SORT_TOKENS * p.top_k;
    int end = min(pairs, first + SORT_TOKENS * p.top_k);
    int tokens[OWN], experts[OWN];
    auto own_pair = [&](int i) { return first + i * 32 * SORT_WARPS + (int)threadIdx.x; };
#pragma unroll
    for (int i = 0; i < OWN; i++) tokens[i] = own_pair(i) / p.top_k;
    pdl_wait();

#pragma unroll
    for (int i = 0; i < OWN; i++) experts[i] = own_pair(i) < end ? p.top_k_ids[own_pair(i)] : -1;
#pragma unroll 8
    for (int i = threadIdx.x; i < pairs - (end - first); i += blockDim.x)
        atomicAdd(i < first ? sort.earlier + p.top_k_ids[i] : sort.later + p.top_k_ids[i + end - first], 1);
#pragma unroll
    for (int i = 0; i < OWN; i++)
        if (experts[i] >= 0) sort.count(tokens[i], experts[i]);
    sort.lay_out_runs();
#pragma unroll
    for (int i = 0; i < OWN; i++)
        if (experts[i] >= 0) sort.scatter(own_pair(i), tokens[i], experts[i]);
}

void launch_top_k(const Launch *launch, const Route *p) {
    with_experts_per_lane(p, [&](auto per_lane) {
        if (launch->grid.x == 1)
            launch_kernel<route_top_k<per_lane.value, true>>(launch, *p);
        else
            launch_kernel<route_top_k<per_lane.value, false>>(launch, *p);
    });
}

void launch_sort_pairs(const Launch *launch, const Route *p) { launch_kernel<sort_pairs>(launch, *p); }
