/* Attention of a row's heads to the latents that were chosen for it. A warp has a quarter of the latent, both
 * as the key and as the value, so it copies its own columns and waits for no other's. The warps meet once a
 * stage, to add up their scores, and each then does the whole softmax. */
#include "backend/cuda/kernels/attention/softmax.cuh"
#include "backend/cuda/kernels/sparse/blocks.cuh"

constexpr int WARP_DIMS = (int)MAX_LATENT_DIM / SPARSE_WARPS;
constexpr int WARP_CHUNKS = WARP_DIMS / 8;
constexpr int STEPS = WARP_DIMS / 16;
static_assert(WARP_CHUNKS == 16 && SPARSE_POSITIONS == 16 && SPARSE_QUERIES == 16);

/* A warp's part of a stage. Chunk c of 16 bytes lies at c ^ (position % 8). */
using Stage = uint4[SPARSE_POSITIONS][WARP_CHUNKS];

struct SparseMemory {
    Stage rings[SPARSE_WARPS][SPARSE_STAGES];
    float4 scores[2][SPARSE_WARPS][2][32];
};
static_assert(sizeof(SparseMemory) == SPARSE_SHARED_BYTES);

/* The positions that a row sees, numbered from 0. Stage s of those falls to split s % splits. */
struct VisibleList {
    const SparseAttention &p;
    BatchRow row;
    const int32_t *choices = nullptr; /* if it sees everything */
    int count, stages;

    __device__ __forceinline__ VisibleList(const SparseAttention &attention, int index)
        : p(attention), row(attention.rows.rows[index]) {
        int skipped = max(0, complete_blocks(p.rows, row.position) - p.rows.top_blocks);
        if (skipped) choices = p.choices + (size_t)index * (p.rows.top_blocks + 1);
        count = row.position + 1 - (skipped << p.rows.block_shift);
        stages = (CEIL_DIV(count, SPARSE_POSITIONS) + p.splits - 1 - (int)blockIdx.y) / p.splits;
    }

    __device__ __forceinline__ int first_of(int stage) const {
        return (blockIdx.y + stage * p.splits) * SPARSE_POSITIONS;
    }

    /* The cache index of the stage's position lane % 16, or -1 past the last. */
    __device__ __forceinline__ int look_up(int stage) const {
        int i = first_of(stage) + threadIdx.x % SPARSE_POSITIONS;
        int shift = p.rows.block_shift;
        if (i >= count) return -1;
        return choices ? __ldcg(choices + (i >> shift)) + (i & ((1 << shift) - 1))
                       : cache_index(p.rows, row.slot, i);
    }
};

DEVICE uint4 &own_chunk(Stage &stage, int i) {
    int position = 2 * i + threadIdx.x % 32 / WARP_CHUNKS;
    return stage[position][(threadIdx.x % WARP_CHUNKS) ^ (position % 8)];
}

DEVICE void copy_stage_scales(const CacheView &cache, int own_index, Stage &stage) {
    bool has_dims = threadIdx.x / 32 * WARP_DIMS + threadIdx.x % WARP_CHUNKS * 8 < cache.record_values;
#pragma unroll 1
    for (int i = 0; i < SPARSE_POSITIONS / 2; i++) {
        int index = __shfl_sync(ALL_LANES, own_index, 2 * i + threadIdx.x % 32 / WARP_CHUNKS);
        unsigned at = max(index, 0);
        copy_scales(shared_address(&own_chunk(stage, i).z),
                    scales_at(cache, at / KV_PAGE_TOKENS, 0, at % KV_PAGE_TOKENS), has_dims && index >= 0);
    }
}

/* What lies past the last position or dimension becomes zeros. Codes of 8 bits land in the first half of each
 * chunk, and for INT8 their scales follow. */
DEVICE void copy_stage(const CacheView &cache, int own_index, Stage &stage) {
    int dim = threadIdx.x / 32 * WARP_DIMS + threadIdx.x % WARP_CHUNKS * 8;
    unsigned index = own_index;
    uintptr_t own_record =
        own_index < 0 ? 0 : (uintptr_t)record_at(cache, index / KV_PAGE_TOKENS, 0, index % KV_PAGE_TOKENS);
#pragma unroll
    for (int i = 0; i < SPARSE_POSITIONS / 2; i++) {
        uintptr_t record = __shfl_sync(ALL_LANES, own_record, 2 * i + threadIdx.x % 32 / WARP_CHUNKS);
        auto from = (const uint8_t *)record + dim * cache.value_bytes;
        bool valid = record && dim < cache.record_values;
        if (cache.value_bytes == 1)
            cp_async_8(shared_address(&own_chunk(stage, i)), valid ? from : cache.records, valid);
        else
            cp_async(shared_address(&own_chunk(stage, i)), valid ? from : cache.records, valid);
    }
    if (cache.scales_at) copy_stage_scales(cache, own_index, stage);
    cp_async_commit();
}

DEVICE void await_stage(const CacheView &cache, Stage &stage) {
    cp_async_wait<SPARSE_STAGES - 1>();
    if (cache.value_bytes == 1) {
        with_code_type(cache, [&](auto type) {
#pragma unroll
            for (int i = 0; i < SPARSE_POSITIONS / 2; i++) {
                uint4 &chunk = own_chunk(stage, i);
                chunk = widen(Widener<type.value>(scale_pair(chunk.z, chunk.z, false)), {chunk.x, chunk.y});
            }
        });
    }
    __syncwarp(); /* every lane's copies have landed */
}

/* The whole block calls it. */
DEVICE void compute_scores(const uint32_t (&q)[STEPS][4], const Stage &stage,
                           float4 (&exchange)[SPARSE_WARPS][2][32], float (&scores)[2][4]) {
    int lane = threadIdx.x % 32;
    float own[2][2][4] = {}; /* two chains of sums */
#pragma unroll
    for (int step = 0; step < STEPS; step++) {
        uint32_t b[4];
        ldmatrix(b, shared_address(&stage[lane / 16 * 8 + lane % 8][(2 * step + lane / 8 % 2) ^ (lane % 8)]));
        mma(own[step % 2][0], q[step], b[0], b[1]);
        mma(own[step % 2][1], q[step], b[2], b[3]);
    }
#pragma unroll
    for (int tile = 0; tile < 2; tile++) {
        auto sum = [&](int i) { return own[0][tile][i] + own[1][tile][i]; };
        exchange[threadIdx.x / 32][tile][lane] = {sum(0), sum(1), sum(2), sum(3)};
    }
    __syncthreads(); /* all warps' scores are written */
#pragma unroll
    for (int i = 0; i < 2 * SPARSE_WARPS; i++) {
        float4 partial = exchange[i / 2][i % 2][lane];
        scores[i % 2][0] += partial.x;
        scores[i % 2][1] += partial.y;
        scores[i % 2][2] += partial.z;
        scores[i % 2][3] += partial.w;
    }
}

DEVICE void accumulate_values(const float (&probabilities)[2][4], const Stage &stage,
                              float (&acc)[WARP_CHUNKS][4]) {
    int lane = threadIdx.x % 32;
    uint32_t a[4], b[4];
    accumulators_operand(probabilities, 0, a);
#pragma unroll
    for (int tile = 0; tile < WARP_CHUNKS; tile += 2) {
        ldmatrix_trans(b, shared_address(&stage[lane % 16][(tile + lane / 16) ^ (lane % 8)]));
        mma(acc[tile], a, b[0], b[1]);
        mma(acc[tile + 1], a, b[2], b[3]);
    }
}

/* `head` is the lane's first of two, which lie 8 apart. */
DEVICE void write_results(const SparseAttention &p, int row, int head, const OnlineSoftmax &softmax,
                          const float (&acc)[WARP_CHUNKS][4]) {
    int latent = p.rows.cache.record_values;
    int dim = threadIdx.x / 32 * WARP_DIMS + threadIdx.x % 4 * 8;
#pragma unroll
    for (int which = 0; which < 2; which++, head += 8) {
        size_t query = (size_t)row * p.heads + head;
        SparsePartial *partial = p.partials + query * p.splits + blockIdx.y;
        Bf16 *values = p.splits > 1 ? partial->values : p.out + query * latent;
        float sum = warp_reduce<4>(softmax.running_sum[which], Add());
        float factor = sum > 0 ? rcp_approx(sum) : 0;
        auto pair = [&](int i) {
            return to_bf16x2(acc[i][2 * which] * factor, acc[i][2 * which + 1] * factor);
        };
#pragma unroll
        for (int i = 0; i < WARP_CHUNKS; i += 4) {
            uint4 vector = transpose_quad({pair(i), pair(i + 1), pair(i + 2), pair(i + 3)});
            if (head < p.heads && dim + 8 * i < latent) __stcg((uint4 *)(values + dim + 8 * i), vector);
        }
        if (p.splits > 1 && head < p.heads && dim == 0)
            partial->lse = softmax.running_max[which] + __log2f(sum);
    }
}

static __global__ void __launch_bounds__(32 * SPARSE_WARPS, 3)
    sparse_attention(const __grid_constant__ SparseAttention p) {
    extern __shared__ __align__(128) uint8_t shared[];
    auto &memory = *(SparseMemory *)shared;
    pdl_launch_dependents();
    const CacheView &cache = p.rows.cache;
    int lane = threadIdx.x % 32;
    int tiles = CEIL_DIV(p.heads, SPARSE_QUERIES);
    int row = blockIdx.x / tiles;
    int head = blockIdx.x % tiles * SPARSE_QUERIES + lane / 4;
    Stage(&ring)[SPARSE_STAGES] = memory.rings[threadIdx.x / 32];

    /* Prologue, and the PDL wait. Each index is looked up a stage before its copy starts. */
    VisibleList visible(p, row);
    if (visible.choices) pdl_wait();
    int indices[SPARSE_STAGES + 1];
#pragma unroll
    for (int stage = 0; stage <= SPARSE_STAGES; stage++) indices[stage] = visible.look_up(stage);
    pdl_wait();
    uint32_t q[STEPS][4];
#pragma unroll
    for (int i = 0; i < 4 * STEPS; i++) {
        int dim = threadIdx.x / 32 * WARP_DIMS + i / 2 * 8 + lane % 4 * 2;
        size_t query = (size_t)row * p.heads + min(head + i % 2 * 8, p.heads - 1);
        q[i / 4][i % 4] = dim < cache.record_values
                              ? __ldcg((const uint32_t *)(p.q + query * cache.record_values + dim))
                              : 0;
    }
#pragma unroll
    for (int stage = 0; stage < SPARSE_STAGES; stage++) copy_stage(cache, indices[stage], ring[stage]);

    /* Main loop. */
    OnlineSoftmax softmax;
    float acc[WARP_CHUNKS][4] = {};
    int next_index = indices[SPARSE_STAGES];
#pragma unroll 1
    for (int stage = 0; stage < visible.stages; stage++) {
        Stage &records = ring[stage % SPARSE_STAGES];
        await_stage(cache, records);
        float scores[2][4] = {};
        compute_scores(q, records, memory.scores[stage % 2], scores);
        int left = visible.count - visible.first_of(stage) - lane % 4 * 2;
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (i / 4 * 8 + i % 2 >= left) scores[i / 4][i % 4] = -INFINITY;
        softmax.update(scores, p.score_scale * (float)M_LOG2E);
        if (softmax.must_rescale()) softmax.rescale(acc);
        accumulate_values(scores, records, acc);
        __syncwarp(); /* no lane still reads the stage */
        copy_stage(cache, next_index, records);
        next_index = visible.look_up(stage + SPARSE_STAGES + 1);
    }
    write_results(p, row, head, softmax, acc);
    cp_async_wait<0>();
}

void launch_sparse_attention(const Launch *launch, const SparseAttention *p) {
    launch_kernel<sparse_attention>(launch, *p);
}

/* Lane i has the log-sum-exp of split i. A split without positions has zeros, and a weight of 0. */
static __global__ void __launch_bounds__(MAX_LATENT_DIM / 4) sparse_merge(const SparseAttention p) {
    pdl_launch_and_wait();
    const SparsePartial *partials = p.partials + (size_t)blockIdx.x * p.splits;
    int latent = p.rows.cache.record_values;
    int lane = threadIdx.x % 32;
    bool valid = 4 * threadIdx.x < latent;
    float lse = lane < p.splits ? __ldcg(&partials[lane].lse) : -INFINITY;
    uint2 pairs[SPARSE_MAX_SPLITS];
#pragma unroll
    for (int i = 0; i < SPARSE_MAX_SPLITS; i++)
        pairs[i] = valid && i < p.splits ? __ldcg((const uint2 *)partials[i].values + threadIdx.x) : uint2{};

    float own_weight = exp2_approx(lse - warp_reduce(lse, Max()));
    own_weight *= rcp_approx(warp_reduce(own_weight, Add()));
    float sums[4] = {};
#pragma unroll
    for (int i = 0; i < SPARSE_MAX_SPLITS; i++) {
        float weight = __shfl_sync(ALL_LANES, own_weight, i);
        sums[0] += weight * low_half(pairs[i].x);
        sums[1] += weight * high_half(pairs[i].x);
        sums[2] += weight * low_half(pairs[i].y);
        sums[3] += weight * high_half(pairs[i].y);
    }
    if (valid)
        ((uint2 *)(p.out + (size_t)blockIdx.x * latent))[threadIdx.x] = {to_bf16x2(sums[0], sums[1]),
                                                                         to_bf16x2(sums[2], sums[3])};
}

void launch_sparse_merge(const Launch *launch, const SparseAttention *p) {
    launch_kernel<sparse_merge>(launch, *p);
}
