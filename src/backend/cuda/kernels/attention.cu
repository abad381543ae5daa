/* The shapes that the kernels over the paged cache are built in, and the merging of their splits. */
#include "backend/cuda/kernels/attention_decode.cuh"
#include "backend/cuda/kernels/attention_prefill.cuh"

constexpr int MAX_SPLITS = 144, FIXED_SPLITS = 32, SPLIT_BLOCKS_PER_PROCESSOR = 2,
              MAX_TILE_PART_BYTES = 72 * 1024;
constexpr int MERGE_THREADS = 256, SPLITS_A_THREAD = 9;

/* The grid is (blocks, KV heads, tiles). 1 << shift threads share out the splits of one of a Part's vectors.
 */
template <typename S>
static __global__ __launch_bounds__(MERGE_THREADS) void merge_splits(const Attention p, int splits,
                                                                     int shift) {
    release_successor();
    QueryTile tile = p.tiles[blockIdx.z];
    Reach reach(p, tile, S::POSITIONS);
    int item = (blockIdx.x * MERGE_THREADS + threadIdx.x) >> shift, member = threadIdx.x & ((1 << shift) - 1);
    int index = item / (S::VALUE / 8), vector = item % (S::VALUE / 8), dim = vector / 4 * 32;
    int used = 0; /* a bit for each of this thread's splits */
#pragma unroll
    for (int i = 0, split = member; i < SPLITS_A_THREAD; i++, split += 1 << shift)
        used |= (index < tile.count && split < splits && reach.lead(split, splits) < reach.stages) << i;
    const Part<S> *parts = Part<S>::find(p, blockIdx.z, index, splits, 0);
    Bf16 *out = Query(p, tile, blockIdx.y, index).out(p) + dim + vector % 4 * 2;
    asm volatile("" : "+l"(parts), "+l"(out), "+r"(used));
    await_inputs();

    uint4 values[SPLITS_A_THREAD];
    float levels[SPLITS_A_THREAD], top = -1e30F, total = 0, sums[8] = {};
#pragma unroll
    for (int i = 0, split = member; i < SPLITS_A_THREAD; i++, split += 1 << shift) {
        levels[i] = used >> i & 1 ? __ldcg(&parts[split].level) : -INFINITY;
        values[i] = used >> i & 1 ? __ldcg(parts[split].vectors + vector) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < SPLITS_A_THREAD; i++) top = fmaxf(top, levels[i]);
#pragma unroll 1
    for (int step = 1; step < 1 << shift; step *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, step));
#pragma unroll
    for (int i = 0; i < SPLITS_A_THREAD && used >> i; i++) {
        float weight = power_of_two(levels[i] - top);
        uint32_t pairs[4] = {values[i].x, values[i].y, values[i].z, values[i].w};
        total += weight;
#pragma unroll
        for (int j = 0; j < 8; j++) sums[j] += weight * (j % 2 ? high_half : low_half)(pairs[j / 2]);
    }
#pragma unroll 1
    for (int step = 1; step < 1 << shift; step *= 2) {
        total += __shfl_xor_sync(ALL_LANES, total, step);
#pragma unroll
        for (int j = 0; j < 8; j++) sums[j] += __shfl_xor_sync(ALL_LANES, sums[j], step);
    }
    if (member || index >= tile.count) return;
    float factor = reciprocal(total);
#pragma unroll
    for (int j = 0; j < 4; j++)
        if (dim + 8 * j < p.shape.value_dim)
            *(uint32_t *)(out + 8 * j) = narrow_pair(sums[2 * j] * factor, sums[2 * j + 1] * factor);
}

template <typename F> static auto with_shape(const AttentionShape *shape, TileKind kind, bool roomy, F f) {
    if (shape->latent) {
        if (kind == TILES_PREFILL) return f(PrefillShape<576, 512, 4, 2, 32>());
        if (kind == TILES_VERIFY)
            return roomy ? f(DecodeShape<576, 512, 40, 8, 32, 3>())
                         : f(DecodeShape<576, 512, 40, 8, 32, 2>());
        return roomy ? f(DecodeShape<576, 512, 24, 8, 32, 3>()) : f(DecodeShape<576, 512, 24, 8, 32, 2>());
    }
    if (shape->key_dim <= 128) {
        if (kind == TILES_PREFILL) return f(PrefillShape<128, 128, 8, 1, 64>());
        if (kind == TILES_VERIFY) return f(PrefillShape<128, 128, 4, 1, 64>());
        return roomy ? f(DecodeShape<128, 128, 16, 4, 64, 3>()) : f(DecodeShape<128, 128, 16, 4, 64, 2>());
    }
    return kind == TILES_DECODE ? f(DecodeShape<256, 256, 16, 4, 32, 2>())
                                : f(PrefillShape<256, 256, 4, 2, 32>());
}

int attention_tile_queries(const AttentionShape *shape, TileKind kind) {
    return with_shape(shape, kind, false, [](auto s) { return s.QUERIES; });
}

size_t attention_part_bytes(const Gpu *gpu) {
    return (size_t)SPLIT_BLOCKS_PER_PROCESSOR * gpu->processors * MAX_TILE_PART_BYTES;
}

template <typename S> static void launch_shape(const Gpu *gpu, const Attention *p, int splits) {
    static_assert(S::STAGES > 2 || S::SHARED_BYTES <= PORTABLE_SHARED_BYTES);
    static_assert(S::QUERIES * sizeof(Part<S>) <= MAX_TILE_PART_BYTES);
    dim3 grid(p->tile_count, p->shape.kv_heads, splits);
    if constexpr (S::DECODES)
        launch(gpu, attend_decode<S>, grid, S::THREADS, S::SHARED_BYTES, *p);
    else
        launch(gpu, attend_prefill<S>, grid, S::THREADS, S::SHARED_BYTES, *p);
    if (splits == 1) return;
    int shift = 0;
    while (SPLITS_A_THREAD << shift < splits) shift++;
    grid =
        dim3(CEIL_DIV(S::QUERIES * S::VALUE / 8 << shift, MERGE_THREADS), p->shape.kv_heads, p->tile_count);
    launch(gpu, merge_splits<S>, grid, MERGE_THREADS, 0, *p, splits, shift);
}

static void launch_splits(const Gpu *gpu, const Attention *p, int splits) {
    with_shape(&p->shape, p->kind, gpu->shared_bytes > 200 * 1024,
               [&](auto s) { launch_shape<decltype(s)>(gpu, p, splits); });
}

/* As many tiles at a time as there is room for their parts. */
static void launch_fixed_splits(const Gpu *gpu, const Attention *p) {
    int room = SPLIT_BLOCKS_PER_PROCESSOR * gpu->processors / p->shape.kv_heads;
    int splits = MAX(1, MIN(FIXED_SPLITS, room / 4)), at_once = MAX(1, room / splits);
    Attention some = *p;
    for (int first = 0; first < p->tile_count; first += at_once) {
        some.tiles = p->tiles + first, some.tile_count = MIN(at_once, p->tile_count - first);
        launch_splits(gpu, &some, splits);
    }
}

void launch_attention(const Gpu *gpu, const Attention *p) {
    if (gpu->invariant) return launch_fixed_splits(gpu, p);
    bool small_blocks = !p->shape.latent && p->kind != TILES_PREFILL;
    int blocks = gpu->processors * (small_blocks ? SPLIT_BLOCKS_PER_PROCESSOR : 1);
    /* Splits without a stage would take the places in which the next kernels load their weights early. */
    int positions = with_shape(&p->shape, p->kind, false, [](auto s) { return s.POSITIONS; });
    int most = p->context ? MIN(MAX_SPLITS, CEIL_DIV(p->context, positions)) : MAX_SPLITS;
    launch_splits(gpu, p, MAX(1, MIN(most, blocks / (p->tile_count * p->shape.kv_heads))));
}
