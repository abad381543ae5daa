/* Merges the partial results of split-KV by their log-sum-exp. A lane has four of a query's values, so a warp
 * reads each split's in one piece. Before the PDL wait it reads only the list of work and the tiles. */
#include "backend/cuda/kernels/attention/paged_work.cuh"

template <int VALUE_, int QUERIES_, int POSITIONS_> struct MergeShape {
    static constexpr int VALUE = VALUE_;
    static constexpr int QUERIES = QUERIES_;
    static constexpr int POSITIONS = POSITIONS_;
    static constexpr int PARTS = VALUE / MERGE_VALUES; /* of a query */
};

/* Some splits' values, each weighted by exp2(its log-sum-exp - max_lse), and the sum of those weights. */
struct Merged {
    float values[4];
    float max_lse, total;
};

/* The warp's splits lie `step` apart. `used` has a bit for each that had any positions. */
template <int VALUE>
DEVICE Merged merge_own_splits(const PartialResult<VALUE> *first, int step, int part, uint32_t used) {
    int lane = threadIdx.x % 32;

    /* All loads start before any is used. Lane i has the log-sum-exp of split i. */
    float lse = (used >> lane) & 1 ? __ldcg(&first[lane * step].lse) : -INFINITY;
    uint2 pairs[MERGE_SPLITS_PER_WARP];
#pragma unroll
    for (int i = 0; i < MERGE_SPLITS_PER_WARP; i++)
        pairs[i] =
            (used >> i) & 1 ? __ldcg((const uint2 *)first[i * step].values + part * 32 + lane) : uint2{};

    Merged merged = {.max_lse =
                         from_ordered_bits(__reduce_max_sync(ALL_LANES, ordered_bits(fmaxf(lse, -1e30F))))};
    float own_weight = exp2_approx(lse - merged.max_lse);
#pragma unroll
    for (int i = 0; i < MERGE_SPLITS_PER_WARP; i++) {
        if (i % 6 == 0 && !(used >> i)) break;
        float weight = __shfl_sync(ALL_LANES, own_weight, i);
        merged.total += weight;
        merged.values[0] += weight * low_half(pairs[i].x);
        merged.values[1] += weight * high_half(pairs[i].x);
        merged.values[2] += weight * low_half(pairs[i].y);
        merged.values[3] += weight * high_half(pairs[i].y);
    }
    return merged;
}

/* The whole block calls it, and each team's first warp gets the result. */
DEVICE void merge_team(Merged &own, int team) {
    __shared__ float4 values[MERGE_WARPS][32];
    __shared__ float2 weights[MERGE_WARPS];
    int warp = threadIdx.x / 32;
    int lane = threadIdx.x % 32;
    values[warp][lane] = {own.values[0], own.values[1], own.values[2], own.values[3]};
    if (lane == 0) weights[warp] = {own.max_lse, own.total};
    __syncthreads(); /* every warp's are written */
    if (warp & (team - 1)) return;
    float2 theirs[MERGE_WARPS];
    Merged all = {.max_lse = -1e30F};
#pragma unroll
    for (int i = 0; i < MERGE_WARPS; i++) {
        theirs[i] = i < team ? weights[warp + i] : float2{-INFINITY, 0};
        all.max_lse = fmaxf(all.max_lse, theirs[i].x);
    }
#pragma unroll
    for (int i = 0; i < MERGE_WARPS; i++) {
        float factor = exp2_approx(theirs[i].x - all.max_lse);
        float4 more = i < team ? values[warp + i][lane] : float4{};
        all.total += factor * theirs[i].y;
        all.values[0] += factor * more.x;
        all.values[1] += factor * more.y;
        all.values[2] += factor * more.z;
        all.values[3] += factor * more.w;
    }
    own = all;
}

template <typename S>
static __global__ void __launch_bounds__(32 * MERGE_WARPS, MERGE_BLOCKS_PER_SM)
    merge_splits(const PagedAttention p, int splits) {
    pdl_launch_dependents();

    /* Prologue: the tile, and which of the warp's splits had any positions. */
    TileSplit work =
        p.work ? p.work[blockIdx.z]
               : TileSplit{.tile = (int)blockIdx.z, .splits = splits, .partial = (int)blockIdx.z * splits};
    if (work.splits < 2) return pdl_wait();
    QueryTile tile = p.tiles[work.tile];
    VisibleRange visible(p, tile, S::POSITIONS);
    int lane = threadIdx.x % 32;
    int warp = warp_uniform(threadIdx.x / 32);
    int shift = merge_team_shift(work.splits);
    int member = warp & ((1 << shift) - 1);
    int split = member + (lane << shift);
    uint32_t used = __ballot_sync(ALL_LANES, split < work.splits &&
                                                 visible.skipped_stages(split, work.splits) < visible.stages);
    int step = (p.shape.kv_heads * S::QUERIES) << shift;
    int teams = MERGE_WARPS >> shift;
    int parts = tile.count * S::PARTS;

    /* Main loop. The grid suits the usual number of splits, so it mostly runs once. */
#pragma unroll 1
    for (int first = blockIdx.x * teams; first < parts; first += gridDim.x * teams) {
        int part = min(first + (warp >> shift), parts - 1);
        int dim = part % S::PARTS * MERGE_VALUES + 4 * lane;
        const PartialResult<S::VALUE> *partials =
            find_partial<S>(p, work.partial + member, blockIdx.y, part / S::PARTS);
        Query query(p, tile, blockIdx.y, part / S::PARTS);
        Bf16 *out = query.out(p) + dim;
        asm volatile("" : "+l"(partials), "+l"(out)); /* keeps their arithmetic before the wait */
        pdl_wait();

        Merged merged = merge_own_splits(partials, step, part % S::PARTS, used);
        if (shift) merge_team(merged, 1 << shift);
        float factor = rcp_approx(merged.total);
        if (!member && first + (warp >> shift) < parts && dim < p.shape.value_dim)
            *(uint2 *)out = {to_bf16x2(merged.values[0] * factor, merged.values[1] * factor),
                             to_bf16x2(merged.values[2] * factor, merged.values[3] * factor)};
        if (p.lse && !member && !dim && first + (warp >> shift) < parts)
            *query.lse(p) = merged.max_lse + __log2f(merged.total);
        __syncthreads(); /* no warp still reads what its team passed */
    }
}

void launch_merge_splits(const Launch *launch, const MergeSplits *p) {
    with_index<COUNT_OF(PAGED_TILES)>(p->attention.tile, [&](auto index) {
        constexpr PagedTile T = PAGED_TILES[index.value];
        static_assert(sizeof(PartialResult<T.value_dim>) == paged_partial_bytes(T));
        launch_kernel<merge_splits<MergeShape<T.value_dim, T.queries, T.positions>>>(launch, p->attention,
                                                                                     p->splits);
    });
}
