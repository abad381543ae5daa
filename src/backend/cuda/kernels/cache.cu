#include "backend/cuda/kernels/cache.h"
#include "backend/cuda/kernels/held.cuh"
#include "backend/cuda/kernels/records.cuh"

/* Value i of a head, once weighted and rotated, is own * x[i] + other * x[partner]. Known before the wait. */
struct Mixture {
    int partner;
    float own = 1, other = 0;

    Mixture() = default;
    __device__ __forceinline__ Mixture(const Rotation &rotation, const float *weight, int row, int i)
        : partner(i) {
        if (i < rotation.dims) {
            int half = rotation.dims / 2;
            bool second = rotation.interleaved ? i % 2 : i >= half;
            float2 turn =
                __ldcg(rotation.turns + row * half + (rotation.interleaved ? i / 2 : i - second * half));
            partner += (second ? -1 : 1) * (rotation.interleaved ? 1 : half);
            own = turn.x, other = second ? turn.y : -turn.y;
            if (weight) other *= weight[partner];
        }
        if (weight) own *= weight[i];
    }
};

/* Where a head's values go. */
struct Target {
    void *values;
    bool fp8 = false;

    __device__ __forceinline__ void put(int i, float low, float high) const {
        if (fp8)
            ((uint16_t *)values)[i / 2] = fp8_pair(low, high);
        else
            ((uint32_t *)values)[i / 2] = narrow_pair(low, high);
    }
};

DEVICE Target in_record(const CacheView &cache, const int32_t *places, int row, int kv_head, int first) {
    int place = __ldcg(places + row * MAX_CACHE_GROUPS + cache.group);
    return {record_at(cache, place / PAGE_TOKENS, kv_head, place % PAGE_TOKENS) + first * cache.value_bytes,
            cache.value_bytes == 1};
}

/* One warp awaits the inputs, and norms and rotates `count` values, at most 64 * PAIRS. They go to `to`,
 * which may be `from`, and to `also` unless that is NULL. */
template <int PAIRS, typename T>
DEVICE void finish_head(const T *from, int count, const Norm &norm, const Rotation &rotation, int row,
                        Target to, Bf16 *also = nullptr) {
    auto index = [](int j) { return j / 2 * 64 + (int)threadIdx.x % 32 * 2 + j % 2; };
    Mixture mixtures[2 * PAIRS];
#pragma unroll
    for (int j = 0; j < 2 * PAIRS; j++)
        mixtures[j] = {rotation, norm.kind == NORM_NONE ? nullptr : norm.weight, row,
                       min(index(j), count - 1)};
    await_inputs();
    float own[2 * PAIRS], other[2 * PAIRS], mean = 0, squares = 0, factor = 1;
#pragma unroll
    for (int j = 0; j < 2 * PAIRS; j++) {
        own[j] = index(j) < count ? widen(from[index(j)]) : 0;
        other[j] = rotation.dims ? widen(from[mixtures[j].partner]) : 0;
    }
    if (norm.kind == NORM_LAYER) {
#pragma unroll
        for (int j = 0; j < 2 * PAIRS; j++) mean += own[j];
        mean = warp_reduce(mean, Add()) / count;
    }
    if (norm.kind != NORM_NONE) {
#pragma unroll
        for (int j = 0; j < 2 * PAIRS; j++)
            squares += index(j) < count ? (own[j] - mean) * (own[j] - mean) : 0;
        factor = rsqrtf(warp_reduce(squares, Add()) * reciprocal(count) + norm.eps);
    }
#pragma unroll
    for (int j = 0; j < 2 * PAIRS; j++)
        own[j] = factor * (mixtures[j].own * (own[j] - mean) +
                           (rotation.dims ? mixtures[j].other * (other[j] - mean) : 0));
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 2 * PAIRS && index(j) < count; j += 2) {
        to.put(index(j), own[j], own[j + 1]);
        if (also) Target{also}.put(index(j), own[j], own[j + 1]);
    }
}

/* A warp for each head of a row. */
template <int PAIRS> static __global__ void store_heads(const StoreHeads p) {
    release_successor();
    int row = blockIdx.x, head = blockIdx.y * blockDim.x / 32 + threadIdx.x / 32;
    if (head >= p.heads + 2 * p.kv_heads) return;
    Bf16 *from = p.qkv + ((size_t)row * (p.heads + 2 * p.kv_heads) + head) * p.head_dim;
    Target to = {from};
    bool is_query = head < p.heads, is_value = head >= p.heads + p.kv_heads;
    if (!is_query)
        to = in_record(p.cache, p.places, row, (head - p.heads) % p.kv_heads, is_value * p.head_dim);
    Norm norm = is_query ? p.q_norm : p.k_norm;
    finish_head<PAIRS>(from, p.head_dim, is_value ? Norm{} : norm, is_value ? Rotation{} : p.rotation, row,
                       to);
}

void launch_store_heads(const Gpu *gpu, const StoreHeads *p) {
    launch(gpu, p->head_dim <= 128 ? store_heads<2> : store_heads<MAX_HEAD_DIM / 64>,
           dim3(p->count, CEIL_DIV(p->heads + 2 * p->kv_heads, 4)), 128, 0, *p);
}

static int latent_blocks(const StoreLatent *p, int warps) {
    return CEIL_DIV(p->count * (p->heads + 2), warps);
}

/* For each row, a warp for each query, for the rotary key and for the latent. */
DEVICE void store_latent_block(const StoreLatent &p, int block) {
    release_successor();
    int item = (block * blockDim.x + threadIdx.x) / 32, row = item / (p.heads + 2),
        head = item % (p.heads + 2);
    if (row >= p.count) return await_inputs();
    int dims = p.rotation.dims;
    const float *latent = p.latents + (size_t)row * p.latent_stride;
    Target record = in_record(p.cache, p.places, row, 0, head == p.heads ? p.latent_dim : 0);
    if (head > p.heads)
        return finish_head<MAX_LATENT_DIM / 64>(latent, p.latent_dim, p.norm, {}, row, record);
    if (head == p.heads) return finish_head<1>(latent + p.latent_dim, dims, {}, p.rotation, row, record);
    size_t query = (size_t)row * p.heads + head;
    Bf16 *from = p.q + query * (p.nope_dim + dims) + p.nope_dim;
    finish_head<1>(from, dims, {}, p.rotation, row,
                   {p.absorbed + query * (p.latent_dim + dims) + p.latent_dim}, p.rotates_q ? from : nullptr);
}

static __global__ void store_latent(const StoreLatent p) { store_latent_block(p, blockIdx.x); }

void launch_store_latent(const Gpu *gpu, const StoreLatent *p) {
    launch(gpu, store_latent, latent_blocks(p, 8), 32 * 8, 0, *p);
}

template <int TOKENS>
static __global__ __launch_bounds__(32 * HELD_TEAM, 2) void absorb_and_store(const Matmul product,
                                                                             const HeldGrid grid,
                                                                             const StoreLatent store) {
    if (blockIdx.x < grid.blocks)
        multiply_held<TOKENS, false>(product, grid, blockIdx.x);
    else
        store_latent_block(store, blockIdx.x - grid.blocks);
}

void launch_absorb_and_store(const Gpu *gpu, const Matmul *product, const StoreLatent *store) {
    with_held_tokens(product->m, [&](auto tokens) {
        HeldGrid grid(product, tokens.value);
        launch(gpu, absorb_and_store<tokens.value>, grid.blocks + latent_blocks(store, grid.warps),
               32 * grid.warps, grid.warps * sizeof(HeldSpace<tokens.value>), *product, grid, *store);
    });
}

/* A thread for 8 values. */
static __global__ void gather(const Gather p) {
    enter_kernel();
    int index = blockIdx.x * blockDim.x + threadIdx.x, chunks = p.cache.record_values / 8;
    int kv_head = index / chunks % p.kv_heads, position = p.first + index / chunks / p.kv_heads;
    if (position >= p.first + p.count) return;
    int page = p.slots.pages[((size_t)p.slot * p.slots.groups + p.cache.group) * p.slots.table_pages +
                             position / PAGE_TOKENS];
    const uint8_t *record = record_at(p.cache, page, kv_head, position % PAGE_TOKENS);
    ((uint4 *)p.out)[index] = p.cache.value_bytes == 1 ? widen_fp8(((const uint2 *)record)[index % chunks])
                                                       : ((const uint4 *)record)[index % chunks];
}

void launch_gather(const Gpu *gpu, const Gather *p) {
    launch(gpu, gather, CEIL_DIV(p->count * p->kv_heads * p->cache.record_values / 8, 256), 256, 0, *p);
}
