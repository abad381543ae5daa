#include "backend/cuda/kernels/attention/kv_cache.cuh"
#include "backend/cuda/kernels/attention/kv_cache.h"
#include "backend/cuda/kernels/gemm/gemv_register.cuh"

/* Value i of a head, times the norm's weight and rotated, is own * x[i] + other * x[partner]. They need only
 * weights and RowMetadata's results, so they are known before the PDL wait. */
struct RopeCoefficients {
    int partner;
    float own = 1;
    float other = 0;

    RopeCoefficients() = default;
    __device__ __forceinline__ RopeCoefficients(const Rotation &rotation, const float *weight, int row, int i)
        : partner(i) {
        if (i < rotation.dims) {
            int half = rotation.dims / 2;
            bool second = rotation.interleaved ? i % 2 : i >= half;
            float2 cos_sin = __ldcg((const float2 *)rotation.cos_sin + row * half +
                                    (rotation.interleaved ? i / 2 : i - second * half));
            partner += (second ? -1 : 1) * (rotation.interleaved ? 1 : half);
            own = cos_sin.x;
            other = second ? cos_sin.y : -cos_sin.y;
            if (weight) other *= weight[partner];
        }
        if (weight) own *= weight[i];
    }
};

/* Where a head's values go. */
struct Destination {
    void *values;
    bool fp8 = false;
    float fp8_factor = 1;

    __device__ __forceinline__ void store_pair(int i, float low, float high) const {
        if (fp8)
            ((uint16_t *)values)[i / 2] = to_fp8x2(low * fp8_factor, high * fp8_factor);
        else
            ((uint32_t *)values)[i / 2] = to_bf16x2(low, high);
    }
};

/* The row's record for a KV head, from its value `first` on. */
DEVICE Destination cache_destination(const CacheView &cache, const int32_t *cache_indices, int row,
                                     int kv_head, int first, float factor) {
    int index = __ldcg(cache_indices + row * MAX_CACHE_GROUPS + cache.group);
    uint8_t *record = record_at(cache, index / KV_PAGE_TOKENS, kv_head, index % KV_PAGE_TOKENS);
    return {
        .values = record + first * cache.value_bytes, .fp8 = cache.value_bytes == 1, .fp8_factor = factor};
}

/* One warp does the PDL wait, and norms and rotates `count` values, at most 64 * PAIRS. They go to `to`,
 * which may be `from`, and to `also` unless that is NULL. */
template <int PAIRS, typename T>
DEVICE void norm_and_rotate(const T *from, int count, const Norm &norm, const Rotation &rotation, int row,
                            Destination to, Bf16 *also = nullptr) {
    auto index = [](int j) { return j / 2 * 64 + (int)threadIdx.x % 32 * 2 + j % 2; };

    /* Before the PDL wait: the norm's weights and the rotation. */
    RopeCoefficients coefficients[2 * PAIRS];
#pragma unroll
    for (int j = 0; j < 2 * PAIRS; j++)
        coefficients[j] = {rotation, norm.kind == NORM_NONE ? nullptr : norm.weight, row,
                           min(index(j), count - 1)};
    pdl_wait();

    /* Load the lane's values, and their partners in the rotation. */
    float own[2 * PAIRS], other[2 * PAIRS];
    float mean = 0;
    float squares = 0;
    float factor = 1;
#pragma unroll
    for (int j = 0; j < 2 * PAIRS; j++) {
        own[j] = index(j) < count ? to_float(from[index(j)]) : 0;
        other[j] = rotation.dims ? to_float(from[coefficients[j].partner]) : 0;
    }

    /* The norm's mean and factor. */
    if (norm.kind == NORM_LAYER) {
#pragma unroll
        for (int j = 0; j < 2 * PAIRS; j++) mean += own[j];
        mean = warp_reduce(mean, Add()) / count;
    }
    if (norm.kind != NORM_NONE) {
#pragma unroll
        for (int j = 0; j < 2 * PAIRS; j++)
            squares += index(j) < count ? (own[j] - mean) * (own[j] - mean) : 0;
        factor = rsqrtf(warp_reduce(squares, Add()) * rcp_approx(count) + norm.eps);
    }

    /* Norm, rotate and store. */
#pragma unroll
    for (int j = 0; j < 2 * PAIRS; j++)
        own[j] = factor * (coefficients[j].own * (own[j] - mean) +
                           (rotation.dims ? coefficients[j].other * (other[j] - mean) : 0));
    __syncwarp(); /* every lane has read its partners, which a store in place overwrites */
#pragma unroll
    for (int j = 0; j < 2 * PAIRS && index(j) < count; j += 2) {
        to.store_pair(index(j), own[j], own[j + 1]);
        if (also) Destination{.values = also}.store_pair(index(j), own[j], own[j + 1]);
    }
}

/* A warp for each head of a row. */
template <int PAIRS> static __global__ void store_kv(const StoreKv p) {
    pdl_launch_dependents();
    int row = blockIdx.x;
    int head = blockIdx.y * blockDim.x / 32 + threadIdx.x / 32;
    if (head >= p.heads + 2 * p.kv_heads) return;
    Bf16 *from = p.qkv + ((size_t)row * (p.heads + 2 * p.kv_heads) + head) * p.head_dim;
    Destination to = {.values = from};
    bool is_query = head < p.heads;
    bool is_value = head >= p.heads + p.kv_heads;
    if (!is_query)
        to = cache_destination(p.cache, p.cache_indices, row, (head - p.heads) % p.kv_heads,
                               is_value * p.head_dim, is_value ? p.value_factor : p.key_factor);
    Norm norm = is_query ? p.q_norm : p.k_norm;
    norm_and_rotate<PAIRS>(from, p.head_dim, is_value ? Norm{} : norm, is_value ? Rotation{} : p.rotation,
                           row, to);
}

void launch_store_kv(const Launch *launch, const StoreKv *p) {
    if (p->head_dim <= 128)
        launch_kernel<store_kv<2>>(launch, *p);
    else
        launch_kernel<store_kv<MAX_HEAD_DIM / 64>>(launch, *p);
}

/* For each row, a warp for each query, for the rotary key and for the latent. */
DEVICE void store_latent_block(const StoreLatent &p, int block) {
    pdl_launch_dependents();
    int item = (block * blockDim.x + threadIdx.x) / 32;
    int row = item / (p.heads + 2);
    int head = item % (p.heads + 2);
    if (row >= p.count) return pdl_wait();
    int dims = p.rotation.dims;
    const float *latent = p.latents + (size_t)row * p.latent_stride;
    Destination record =
        cache_destination(p.cache, p.cache_indices, row, 0, head == p.heads ? p.latent_dim : 0, p.factor);

    /* The last two warps: the latent is only normed, and the rotary key only rotated. */
    if (head > p.heads)
        return norm_and_rotate<MAX_LATENT_DIM / 64>(latent, p.latent_dim, p.norm, {}, row, record);
    if (head == p.heads) return norm_and_rotate<1>(latent + p.latent_dim, dims, {}, p.rotation, row, record);

    /* The others: the rotary end of a query. */
    size_t query = (size_t)row * p.heads + head;
    Bf16 *from = p.q + query * (p.nope_dim + dims) + p.nope_dim;
    if (row >= p.absorbed_rows) return norm_and_rotate<1>(from, dims, {}, p.rotation, row, {.values = from});
    Bf16 *absorbed = p.absorbed + query * (p.latent_dim + dims) + p.latent_dim;
    norm_and_rotate<1>(from, dims, {}, p.rotation, row, {.values = absorbed}, p.rotates_q ? from : nullptr);
}

static __global__ void store_latent(const StoreLatent p) { store_latent_block(p, blockIdx.x); }

void launch_store_latent(const Launch *launch, const StoreLatent *p) {
    launch_kernel<store_latent>(launch, *p);
}

template <int TOKENS>
static __global__ void __launch_bounds__(32 * REGISTER_GEMV_WARPS, 2)
    absorb_and_store(const Gemm gemm, const RegisterGemvGrid grid, const StoreLatent store) {
    if (blockIdx.x < grid.blocks)
        register_gemv_block<TOKENS, false>(gemm, grid, blockIdx.x);
    else
        store_latent_block(store, blockIdx.x - grid.blocks);
}

void launch_absorb_and_store(const Launch *launch, const AbsorbAndStore *p) {
    with_gemv_tokens(p->absorb.gemm.m, [&](auto tokens) {
        launch_kernel<absorb_and_store<tokens.value>>(launch, p->absorb.gemm, p->absorb.grid, p->store);
    });
}

/* A thread for 8 values. */
static __global__ void gather_kv(const GatherKv p) {
    pdl_launch_and_wait();
    int index = blockIdx.x * blockDim.x + threadIdx.x;
    int chunks = p.cache.record_values / 8;
    int kv_head = index / chunks % p.kv_heads;
    int position = p.first + index / chunks / p.kv_heads;
    if (position >= p.first + p.count) return;
    int page = p.slots.pages[((size_t)p.slot * p.slots.groups + p.cache.group) * p.slots.table_pages +
                             position / KV_PAGE_TOKENS];
    const uint8_t *record = record_at(p.cache, page, kv_head, position % KV_PAGE_TOKENS);
    ((uint4 *)p.out)[index] = p.cache.value_bytes == 1 ? fp8_to_bf16(((const uint2 *)record)[index % chunks])
                                                       : ((const uint4 *)record)[index % chunks];
}

void launch_gather_kv(const Launch *launch, const GatherKv *p) { launch_kernel<gather_kv>(launch, *p); }
