/* A warp holds 32 pooled keys as A operands, and the queries of a sequence's rows pass by through shared
 * memory. An mma may take its columns in any order, so a lane has runs of 8 of both. */
#include "backend/cuda/kernels/sparse/blocks.cuh"

constexpr int RUNS = INDEX_MAX_DIM / 32; /* of a lane, in a key or a query */
constexpr int HEAD_TILES = INDEX_MAX_HEADS / 8;

/* The lane's runs of the keys lane / 4 + 8i. */
using Keys = uint4[4][RUNS];

/* A row's queries. The padding spreads two heads over all banks. */
using Queries = uint4[INDEX_MAX_HEADS][INDEX_MAX_DIM / 8 + 4];

/* It does the PDL wait. Keys from `limit` on repeat the last. */
DEVICE void load_keys(const SparseRows &p, int slot, int first, int limit, Keys &keys) {
    int lane = threadIdx.x % 32;
    const uint8_t *stored[4];
#pragma unroll
    for (int i = 0; i < 4; i++) stored[i] = pooled_key(p, slot, min(first + lane / 4 + 8 * i, limit - 1));
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (lane % 4 * 64 < p.dim * p.cache.value_bytes)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(stored[i] + lane % 4 * 64));
    pdl_wait();
#pragma unroll
    for (int i = 0; i < 4 * RUNS; i++) {
        int run = i % RUNS * 4 + lane % 4;
        uint4 &key = keys[i / RUNS][i % RUNS];
        key = {};
        if (8 * run >= p.dim) continue;
        if (p.cache.value_bytes == 1) {
            uint2 codes = __ldcg((const uint2 *)stored[i / RUNS] + run);
            key = {codes.x, codes.y, 0, 0};
        } else {
            key = __ldcg((const uint4 *)stored[i / RUNS] + run);
        }
    }
    if (p.cache.value_bytes > 1) return;
#pragma unroll
    for (int i = 0; i < 4 * RUNS; i++) {
        uint4 &key = keys[i / RUNS][i % RUNS];
        key = widen(Widener<CACHE_FP8>(0), {key.x, key.y});
    }
}

/* Each head's weight goes into the padding of its query. */
DEVICE void copy_queries(const ScoreBlocks &p, int row, Queries &to) {
    constexpr int CHUNKS = INDEX_MAX_DIM / 8;
    const SparseRows &rows = p.rows;
#pragma unroll
    for (int i = 0; i < INDEX_MAX_HEADS * CHUNKS; i += 32 * SCORE_WARPS) {
        int head = (i + threadIdx.x) / CHUNKS;
        int chunk = threadIdx.x % CHUNKS;
        cp_async(shared_address(&to[head][chunk]),
                 p.q + ((size_t)row * rows.heads + head) * rows.dim + 8 * chunk,
                 head < rows.heads && 8 * chunk < rows.dim);
    }
    if (threadIdx.x < INDEX_MAX_HEADS / 4)
        cp_async(shared_address(&to[threadIdx.x][CHUNKS]),
                 p.head_weights + (size_t)row * p.weight_stride + 4 * threadIdx.x,
                 4 * threadIdx.x < rows.heads);
    cp_async_commit();
}

/* The score of the key lane / 4 + 8 * (lane % 4). */
DEVICE float score_keys(const ScoreBlocks &p, const Keys &keys, const Queries &queries) {
    int lane = threadIdx.x % 32;
    float sums[4] = {};
#pragma unroll
    for (int tile = 0; tile < HEAD_TILES; tile++) {
        float products[2][4] = {};
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            uint4 q = queries[8 * tile + lane / 4][4 * run + lane % 4];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                uint4 low = keys[2 * i][run];
                uint4 high = keys[2 * i + 1][run];
                mma(products[i], {low.x, high.x, low.y, high.y}, q.x, q.y);
                mma(products[i], {low.z, high.z, low.w, high.w}, q.z, q.w);
            }
        }
        int head = 8 * tile + lane % 4 * 2;
        float2 weights = ((const float2 *)&queries[head / 4][INDEX_MAX_DIM / 8])[lane % 2];
        if (head >= p.rows.heads) weights.x = 0;
        if (head + 1 >= p.rows.heads) weights.y = 0;
#pragma unroll
        for (int i = 0; i < 8; i++)
            sums[i / 2] = fmaf(i % 2 ? weights.y : weights.x, fmaxf(products[i / 4][i % 4], 0), sums[i / 2]);
    }
    float own = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        float sum = warp_reduce<4>(sums[i], Add());
        if (lane % 4 == i) own = sum;
    }
    return own * p.scale;
}

static __global__ void __launch_bounds__(32 * SCORE_WARPS, 2)
    score_blocks(const __grid_constant__ ScoreBlocks p) {
    __shared__ Queries queries[2];
    pdl_launch_dependents();
    int lane = threadIdx.x % 32;
    int first_row = blockIdx.y * p.block_rows;
    int count = min(p.block_rows, p.rows.count - first_row);
    BatchRow own = p.rows.rows[first_row + min(lane, count - 1)];

    /* Each sequence among the block's rows. */
#pragma unroll 1
    for (int first = 0, end; first < count; first = end) {
        int slot = __shfl_sync(ALL_LANES, own.slot, first);
        unsigned later = __ballot_sync(ALL_LANES, lane > first && own.slot != slot);
        end = later ? __ffs(later) - 1 : count;
        int limit =
            __reduce_max_sync(ALL_LANES, own.slot == slot ? complete_blocks(p.rows, own.position) : 0);
        if (limit <= p.rows.top_blocks) continue;
#pragma unroll 1
        for (int tile = blockIdx.x * SCORE_KEYS; tile < limit; tile += gridDim.x * SCORE_KEYS) {
            int first_key = tile + threadIdx.x / 32 * 32;
            int key = first_key + lane / 4 + lane % 4 * 8;
            Keys keys;
            load_keys(p.rows, slot, first_key, limit, keys);
            __syncthreads(); /* no warp still reads earlier queries */
            copy_queries(p, first_row + first, queries[first % 2]);
#pragma unroll 1
            for (int row = first; row < end; row++) {
                cp_async_wait<0>();
                __syncthreads(); /* the row's queries have landed, and no warp still reads the last row's */
                if (row + 1 < end) copy_queries(p, first_row + row + 1, queries[(row + 1) % 2]);
                float score = score_keys(p, keys, queries[row % 2]);
                if (key < limit) __stcg(p.scores + (size_t)(first_row + row) * p.score_stride + key, score);
            }
        }
    }
    pdl_wait();
}

void launch_score_blocks(const Launch *launch, const ScoreBlocks *p) {
    launch_kernel<score_blocks>(launch, *p);
}
