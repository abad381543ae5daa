#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/softmax.cuh"

constexpr int MAX_SPLITS = 256, MAX_TILE_VALUES = 128 * (256 + 4), SPLIT_BLOCKS_PER_PROCESSOR = 2;

/* Each 16 queries have a team of TEAM warps. A warp takes its share of the key's dimensions for the scores,
 * which the team adds up, and then its share of the value's. Smaller heads are padded with zeros. */
template <int KEY_, int VALUE_, int TEAMS_, int TEAM_, int POSITIONS_, int STAGES_ = 2> struct Shape {
    static constexpr int STAGES = STAGES_;
    static constexpr int KEY = KEY_, VALUE = VALUE_, TEAMS = TEAMS_, TEAM = TEAM_, POSITIONS = POSITIONS_;
    static constexpr bool LATENT = KEY != VALUE;
    static constexpr int THREADS = 32 * TEAMS * TEAM, QUERIES = 16 * TEAMS;
    static constexpr int KEY_STEPS = KEY / TEAM / 16, VALUE_TILES = VALUE / TEAM / 8,
                         SCORE_TILES = POSITIONS / 8;
    static constexpr int ROW_CHUNKS = (LATENT ? KEY : KEY + VALUE) / 8, VALUE_CHUNK = LATENT ? 0 : KEY / 8;
    static constexpr int ROW_BYTES = 16 * ROW_CHUNKS, STAGE_BYTES = POSITIONS * ROW_BYTES;
    static constexpr int SHARED_BYTES = STAGES * STAGE_BYTES + (TEAM > 1 ? THREADS * SCORE_TILES * 16 : 0);
    static_assert((STAGES > 2 || SHARED_BYTES <= PORTABLE_SHARED_BYTES) &&
                  QUERIES * (VALUE + 4) <= MAX_TILE_VALUES);
};

/* The positions that a tile's queries see, and how its stages are dealt among the splits. */
struct Reach {
    int low, high, first_stage, stages, per_split;

    __device__ __forceinline__ Reach(const Attention &p, const QueryTile &tile, int positions, int splits) {
        int group = p.shape.heads / p.shape.kv_heads;
        low = p.window ? max(0, tile.position + tile.first / group - p.window + 1) : 0;
        high = tile.position + (tile.first + tile.count - 1) / group;
        first_stage = low / positions, stages = high / positions - first_stage + 1;
        per_split = CEIL_DIV(stages, splits);
    }
};

struct Query {
    int row, head, position;

    __device__ __forceinline__ Query(const Attention &p, const QueryTile &tile, int kv_head, int index) {
        int group = p.shape.heads / p.shape.kv_heads, place = tile.first + min(index, tile.count - 1);
        row = tile.row + place / group, position = tile.position + place / group;
        head = kv_head * group + place % group;
    }

    __device__ __forceinline__ Bf16 *out(const Attention &p) const {
        return p.out + ((size_t)row * p.shape.heads + head) * p.shape.value_dim;
    }
};

template <typename S>
DEVICE void load_query(const Attention &p, const Query &query, int first_dim, int which,
                       uint32_t (&q)[S::KEY_STEPS][4]) {
    int dim = first_dim + threadIdx.x % 4 * 2;
    const Bf16 *values = p.q + (size_t)query.row * p.q_stride + query.head * p.shape.key_dim + dim;
#pragma unroll
    for (int i = 0; i < 2 * S::KEY_STEPS; i++)
        q[i / 2][i % 2 * 2 + which] = 8 * i < p.shape.key_dim - dim ? *(const uint32_t *)(values + 8 * i) : 0;
}

/* Eight threads copy a record. Those that no query sees become zeros: a page may hold anything there, and
 * 0 * NaN is NaN. */
template <typename S>
DEVICE void copy_stage(const Attention &p, const Reach &reach, int page, int stage, uint32_t to) {
    int row = threadIdx.x / 8, dim = threadIdx.x % 8 * 8, position = stage * S::POSITIONS + row;
    const Bf16 *record = p.cache.records + page * p.cache.page_step +
                         (blockIdx.y * PAGE_TOKENS + position % PAGE_TOKENS) * p.cache.record_values + dim;
    uint64_t policy = cache_policy(!p.prefill);
    to = whole_address(to + settled(row * S::ROW_BYTES + (threadIdx.x % 8 ^ row % 8) * 16));
#pragma unroll
    for (int i = 0; i < S::POSITIONS; i += S::THREADS / 8, record += S::THREADS / 8 * p.cache.record_values) {
        int real_dims = position + i >= reach.low && position + i <= reach.high ? p.shape.key_dim - dim : 0;
#pragma unroll
        for (int col = 0; col < 8 * S::ROW_CHUNKS; col += 64)
            copy_async(to + i * S::ROW_BYTES + 2 * col,
                       record + col % S::KEY + col / S::KEY * p.shape.key_dim, col % S::KEY < real_dims,
                       policy);
    }
}

template <typename S>
DEVICE void score(uint32_t stage, float4 *exchange, const uint32_t (&q)[S::KEY_STEPS][4],
                  float (&scores)[S::SCORE_TILES][4]) {
    int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    uint32_t keys = stage + (lane / 16 * 8 + lane % 8) * S::ROW_BYTES;
#pragma unroll
    for (int step = 0; step < S::KEY_STEPS; step++) {
        int chunk = (warp % S::TEAM * S::KEY_STEPS + step) * 2 + lane / 8 % 2;
#pragma unroll
        for (int tile = 0; tile < S::SCORE_TILES; tile += 2) {
            uint32_t b[4];
            load_matrices(b, keys + tile * 8 * S::ROW_BYTES + (chunk ^ lane % 8) * 16);
            mma(scores[tile], q[step], b[0], b[1]);
            mma(scores[tile + 1], q[step], b[2], b[3]);
        }
    }
    if constexpr (S::TEAM > 1) {
#pragma unroll
        for (int tile = 0; tile < S::SCORE_TILES; tile++)
            exchange[(warp * S::SCORE_TILES + tile) * 32 + lane] = {scores[tile][0], scores[tile][1],
                                                                    scores[tile][2], scores[tile][3]};
        asm volatile("bar.sync %0, %1;" ::"r"(1 + warp / S::TEAM), "n"(32 * S::TEAM) : "memory");
#pragma unroll
        for (int tile = 0; tile < S::SCORE_TILES; tile++) {
            float4 sum = {};
#pragma unroll
            for (int member = 0; member < S::TEAM; member++) {
                float4 part =
                    exchange[((warp / S::TEAM * S::TEAM + member) * S::SCORE_TILES + tile) * 32 + lane];
                sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
            }
            scores[tile][0] = sum.x, scores[tile][1] = sum.y, scores[tile][2] = sum.z,
            scores[tile][3] = sum.w;
        }
    }
}

template <typename S> struct Running : Softmax {
    float out[S::VALUE_TILES][4] = {};

    __device__ __forceinline__ void add_values(uint32_t stage, const float (&weights)[S::SCORE_TILES][4]) {
        int lane = threadIdx.x % 32,
            first_chunk = S::VALUE_CHUNK + threadIdx.x / 32 % S::TEAM * S::VALUE_TILES;
#pragma unroll
        for (int step = 0; step < S::SCORE_TILES; step += 2) {
            uint32_t a[4];
            weights_operand(weights, step / 2, a);
#pragma unroll
            for (int tile = 0; tile < S::VALUE_TILES; tile += 2) {
                uint32_t b[4];
                load_matrices_transposed(b, stage + (8 * step + lane % 16) * S::ROW_BYTES +
                                                ((first_chunk + tile + lane / 16) ^ lane % 8) * 16);
                mma(out[tile], a, b[0], b[1]);
                mma(out[tile + 1], a, b[2], b[3]);
            }
        }
    }
};

/* A split's result for a query: value_dim values, already divided by their total, and then its logarithm. */
DEVICE float *find_part(const Attention &p, int tile, int kv_head, int queries, int query, int splits,
                        int split) {
    return p.parts + ((((size_t)tile * p.shape.kv_heads + kv_head) * queries + query) * splits + split) *
                         (p.shape.value_dim + 4);
}

template <typename S>
DEVICE void write_query(const Attention &p, const Query &query, int tile, int index, int which,
                        const Running<S> &running, float total) {
    int first_dim = threadIdx.x / 32 % S::TEAM * S::VALUE_TILES * 8 + threadIdx.x % 4 * 2;
    float factor = total > 0 ? reciprocal(total) : 0,
          *part = find_part(p, tile, blockIdx.y, S::QUERIES, index, gridDim.z, blockIdx.z);
    if (gridDim.z == 1) {
        Bf16 *out = query.out(p) + first_dim;
#pragma unroll
        for (int i = 0; i < S::VALUE_TILES; i++)
            if (8 * i < p.shape.value_dim - first_dim)
                *(uint32_t *)(out + 8 * i) =
                    narrow_pair(running.out[i][2 * which] * factor, running.out[i][2 * which + 1] * factor);
        return;
    }
#pragma unroll
    for (int i = 0; i < S::VALUE_TILES; i++)
        if (8 * i < p.shape.value_dim - first_dim)
            *(float2 *)(part + first_dim + 8 * i) = {running.out[i][2 * which] * factor,
                                                     running.out[i][2 * which + 1] * factor};
    if (first_dim == 0) part[p.shape.value_dim] = running.largest[which] + __log2f(total);
}

/* The grid is (tiles, KV heads, splits). The last tiles see the most, so they start first. */
template <typename S> static __global__ __launch_bounds__(S::THREADS) void attend(const Attention p) {
    extern __shared__ __align__(128) uint8_t shared[];
    release_successor();
    int tile_index = gridDim.x - 1 - blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    QueryTile tile = p.tiles[tile_index];
    Reach reach(p, tile, S::POSITIONS, gridDim.z);
    int begin = reach.first_stage + blockIdx.z * reach.per_split;
    int end = min(begin + reach.per_split, reach.first_stage + reach.stages);
    if (begin >= end) return await_inputs();
    const int32_t *pages =
        p.slots.pages + ((size_t)tile.slot * p.slots.groups + p.cache.group) * p.slots.table_pages;
    auto page_of = [&](int stage) { return pages[min(stage, end - 1) * S::POSITIONS / PAGE_TOKENS]; };
    uint32_t base = shared_address(shared);
    int index = warp / S::TEAM * 16 + lane / 4, page = page_of(begin);
    Query queries[2] = {{p, tile, (int)blockIdx.y, index}, {p, tile, (int)blockIdx.y, index + 8}};
    auto copy = [&](int stage) {
        if (stage < end)
            copy_stage<S>(p, reach, page, stage, base + (stage - begin) % S::STAGES * S::STAGE_BYTES);
        commit_copies();
        page = page_of(stage + 1);
    };
    /* What earlier steps stored is fetched without waiting. */
#pragma unroll 1
    for (int stage = begin; stage < begin + S::STAGES - 1; stage++) {
        if (stage < end && (stage + 1) * S::POSITIONS > tile.position) await_inputs();
        copy(stage);
    }
    await_inputs();
    uint32_t q[S::KEY_STEPS][4];
#pragma unroll
    for (int which = 0; which < 2; which++)
        load_query<S>(p, queries[which], warp % S::TEAM * S::KEY_STEPS * 16, which, q);

    Running<S> running;
#pragma unroll 1
    for (int stage = begin; stage < end; stage++) {
        uint32_t records = base + (stage - begin) % S::STAGES * S::STAGE_BYTES;
        await_copies<S::STAGES - 2>();
        __syncthreads();
        copy(stage + S::STAGES - 1);

        float scores[S::SCORE_TILES][4] = {};
        score<S>(records, (float4 *)(shared + S::STAGES * S::STAGE_BYTES), q, scores);
        int first = stage * S::POSITIONS;
        if (first + S::POSITIONS > queries[0].position || (p.window && first <= reach.high - p.window)) {
#pragma unroll
            for (int i = 0; i < 4 * S::SCORE_TILES; i++) {
                unsigned age = queries[i % 4 / 2].position - (first + i / 4 * 8 + lane % 4 * 2 + i % 2);
                if (age >= (p.window ? p.window : INT32_MAX)) scores[i / 4][i % 4] = -INFINITY;
            }
        }
        running.weigh(scores, p.score_scale * (float)M_LOG2E);
        running.fade(running.out);
        running.add_values(records, scores);
    }
#pragma unroll
    for (int which = 0; which < 2; which++) {
        float total = warp_reduce<4>(running.total[which], Add());
        if (index + 8 * which < tile.count)
            write_query(p, queries[which], tile_index, index + 8 * which, which, running, total);
    }
}

/* The grid is (tiles x queries, KV heads, stretches of 128 values). The warps share out the splits. */
static __global__ __launch_bounds__(MAX_SPLITS) void merge_splits(const Attention p, int queries,
                                                                  int positions, int splits) {
    constexpr int WARPS = MAX_SPLITS / 32;
    __shared__ float4 sums[WARPS][32];
    __shared__ float2 weights[WARPS];
    release_successor();
    int tile_index = blockIdx.x / queries, index = blockIdx.x % queries, warp = threadIdx.x / 32,
        lane = threadIdx.x % 32;
    QueryTile tile = p.tiles[tile_index];
    Reach reach(p, tile, positions, splits);
    int used = CEIL_DIV(reach.stages, reach.per_split), dim = blockIdx.z * 128 + 4 * lane,
        warps = blockDim.x / 32;

    Bf16 *out = Query(p, tile, blockIdx.y, index).out(p) + dim;
    await_inputs();
    if (index >= tile.count) return;

    float largest = -1e30F, total = 0;
    float4 sum = {};
    auto add = [&](float4 part, float level, float weight) {
        float top = fmaxf(largest, level), old = power_of_two(largest - top),
              fresh = power_of_two(level - top);
        sum = {sum.x * old + part.x * fresh, sum.y * old + part.y * fresh, sum.z * old + part.z * fresh,
               sum.w * old + part.w * fresh};
        largest = top, total = total * old + weight * fresh;
    };
#pragma unroll 1
    for (int first = warp; first < used; first += 4 * warps) {
        float4 parts[4];
        float levels[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            int split = first + i * warps;
            const float *part = find_part(p, tile_index, blockIdx.y, queries, index, splits, split);
            parts[i] = split < used && dim < p.shape.value_dim ? *(const float4 *)(part + dim) : float4{};
            levels[i] = split < used ? part[p.shape.value_dim] : -INFINITY;
        }
#pragma unroll
        for (int i = 0; i < 4; i++) add(parts[i], levels[i], 1);
    }
    sums[warp][lane] = sum;
    if (lane == 0) weights[warp] = {largest, total};
    __syncthreads();
    if (warp || dim >= p.shape.value_dim) return;
#pragma unroll 4
    for (int w = 1; w < warps; w++) add(sums[w][lane], weights[w].x, weights[w].y);
    float factor = reciprocal(total);
    *(uint2 *)out = {narrow_pair(sum.x * factor, sum.y * factor),
                     narrow_pair(sum.z * factor, sum.w * factor)};
}

template <typename F> static auto with_shape(const AttentionShape *shape, bool prefill, bool roomy, F f) {
    if (shape->latent)
        return prefill ? f(Shape<576, 512, 4, 2, 32>())
               : roomy ? f(Shape<576, 512, 2, 4, 32, 3>())
                       : f(Shape<576, 512, 2, 4, 32>());
    if (shape->key_dim <= 128)
        return prefill ? f(Shape<128, 128, 8, 1, 64>())
               : roomy ? f(Shape<128, 128, 1, 4, 64, 3>())
                       : f(Shape<128, 128, 1, 4, 64>());
    return prefill ? f(Shape<256, 256, 4, 2, 32>()) : f(Shape<256, 256, 1, 4, 32>());
}

int attention_tile_queries(const AttentionShape *shape, bool prefill) {
    return with_shape(shape, prefill, false, [](auto s) { return s.QUERIES; });
}

size_t attention_part_floats(const Gpu *gpu) {
    return (size_t)SPLIT_BLOCKS_PER_PROCESSOR * gpu->processors * MAX_TILE_VALUES;
}

void launch_attention(const Gpu *gpu, const Attention *p) {
    int per_processor = p->prefill || p->shape.latent ? 1 : SPLIT_BLOCKS_PER_PROCESSOR;
    int splits =
        MAX(1, MIN(MAX_SPLITS, per_processor * gpu->processors / (p->tile_count * p->shape.kv_heads)));
    with_shape(&p->shape, p->prefill, gpu->shared_bytes > 200 * 1024, [&](auto s) {
        launch(gpu, attend<decltype(s)>, dim3(p->tile_count, p->shape.kv_heads, splits), s.THREADS,
               s.SHARED_BYTES, *p);
        dim3 grid(p->tile_count * s.QUERIES, p->shape.kv_heads, CEIL_DIV(p->shape.value_dim, 128));
        if (splits > 1)
            launch(gpu, merge_splits, grid, MIN(MAX_SPLITS, 32 * CEIL_DIV(splits, 4)), 0, *p, (int)s.QUERIES,
                   (int)s.POSITIONS, splits);
    });
}
