/* The shapes that the kernels over the paged KV cache are built in, and the merging of their splits. */
#include "backend/cuda/kernels/attention/paged_decode.cuh"
#include "backend/cuda/kernels/attention/paged_prefill.cuh"

/* The grid is (blocks, KV heads, tiles). 1 << shift threads share out the splits of one of a PartialResult's
 * vectors. Before the PDL wait it reads only the tiles. */
template <typename S>
static __global__ void __launch_bounds__(MERGE_THREADS)
    merge_splits(const PagedAttention p, int splits, int shift) {
    pdl_launch_dependents();

    /* Prologue: the thread's query and vector, and which of its splits had any positions. */
    QueryTile tile = p.tiles[blockIdx.z];
    VisibleRange visible(p, tile, S::POSITIONS);
    int item = (blockIdx.x * MERGE_THREADS + threadIdx.x) >> shift;
    int member = threadIdx.x & ((1 << shift) - 1);
    int index = item / (S::VALUE / 8);
    int vector = item % (S::VALUE / 8);
    int dim = vector / 4 * 32;
    int used = 0; /* a bit for each of this thread's splits */
#pragma unroll
    for (int i = 0, split = member; i < MERGE_SPLITS_PER_THREAD; i++, split += 1 << shift)
        used |=
            (index < tile.count && split < splits && visible.skipped_stages(split, splits) < visible.stages)
            << i;
    const PartialResult<S> *partials = PartialResult<S>::find(p, blockIdx.z, index, splits, 0);
    Bf16 *out = Query(p, tile, blockIdx.y, index).out(p) + dim + vector % 4 * 2;
    asm volatile("" : "+l"(partials), "+l"(out), "+r"(used)); /* keeps their arithmetic before the wait */
    pdl_wait();

    /* Load all the thread's splits at once, and find the query's largest log-sum-exp. */
    uint4 values[MERGE_SPLITS_PER_THREAD];
    float lses[MERGE_SPLITS_PER_THREAD];
    float max_lse = -1e30F;
    float total = 0;
    float acc[8] = {};
#pragma unroll
    for (int i = 0, split = member; i < MERGE_SPLITS_PER_THREAD; i++, split += 1 << shift) {
        lses[i] = ((used >> i) & 1) ? __ldcg(&partials[split].lse) : -INFINITY;
        values[i] = ((used >> i) & 1) ? __ldcg(partials[split].vectors + vector) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < MERGE_SPLITS_PER_THREAD; i++) max_lse = fmaxf(max_lse, lses[i]);
#pragma unroll 1
    for (int step = 1; step < (1 << shift); step *= 2)
        max_lse = fmaxf(max_lse, __shfl_xor_sync(ALL_LANES, max_lse, step));

        /* Weight each split by its share of the softmax's sum, and add them up: in the thread, then across
         * threads. */
#pragma unroll
    for (int i = 0; i < MERGE_SPLITS_PER_THREAD && (used >> i); i++) {
        float weight = exp2_approx(lses[i] - max_lse);
        uint32_t pairs[4] = {values[i].x, values[i].y, values[i].z, values[i].w};
        total += weight;
#pragma unroll
        for (int j = 0; j < 8; j++) acc[j] += weight * (j % 2 ? high_half : low_half)(pairs[j / 2]);
    }
#pragma unroll 1
    for (int step = 1; step < (1 << shift); step *= 2) {
        total += __shfl_xor_sync(ALL_LANES, total, step);
#pragma unroll
        for (int j = 0; j < 8; j++) acc[j] += __shfl_xor_sync(ALL_LANES, acc[j], step);
    }

    /* Epilogue. */
    if (member || index >= tile.count) return;
    float factor = rcp_approx(total);
#pragma unroll
    for (int j = 0; j < 4; j++)
        if (dim + 8 * j < p.shape.value_dim)
            *(uint32_t *)(out + 8 * j) = to_bf16x2(acc[2 * j] * factor, acc[2 * j + 1] * factor);
}

/* Calls f with the kernels' shape for a PagedTileId, and whether it is the decode kernel's. */
template <typename F> static void with_tile(PagedTileId id, F f) {
    with_index<COUNT_OF(PAGED_TILES)>(id, [&](auto index) {
        constexpr PagedTile T = PAGED_TILES[index.value];
        auto call = [&]<typename S>(S shape) {
            static_assert(S::SHARED_BYTES == paged_shared_bytes(T) &&
                          sizeof(PartialResult<S>) == paged_partial_bytes(T));
            static_assert(S::QUERIES == T.queries && S::STAGES == T.stages);
            f(shape, std::bool_constant<T.team == 0>());
        };
        if constexpr (T.team)
            call(PrefillShape<T.key_dim, T.value_dim, T.warps / T.team, T.team, T.positions>());
        else
            call(DecodeShape<T.key_dim, T.value_dim, T.queries, T.warps, T.positions, T.stages>());
    });
}

void launch_paged_attention(const Launch *launch, const PagedAttention *p) {
    with_tile(p->tile, [&]<typename S>(S, auto decodes) {
        if constexpr (decodes.value)
            launch_kernel<paged_decode<S>>(launch, *p);
        else
            launch_kernel<paged_prefill<S>>(launch, *p);
    });
}

void launch_merge_splits(const Launch *launch, const MergeSplits *p) {
    with_tile(p->attention.tile, [&]<typename S>(S, auto) {
        launch_kernel<merge_splits<S>>(launch, p->attention, p->splits, p->shift);
    });
}
