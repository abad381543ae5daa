#include "backend/cuda/kernels/attention/store.cuh"
#include "backend/cuda/kernels/gemm/gemv_register.cuh"

template <int PAIRS, int HEADS, bool INT8> static __global__ void store_kv(const StoreKv p) {
    pdl_launch_dependents();
    int query_warps = CEIL_DIV(p.heads, HEADS);
    int key_warps = CEIL_DIV(p.kv_heads, HEADS);
    int item = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
    int row = item / (query_warps + 2 * key_warps);
    int warp = item % (query_warps + 2 * key_warps);
    if (row >= p.count) return;
    bool is_query = warp < query_warps;
    bool is_value = warp >= query_warps + key_warps;
    int first = HEADS * (is_query ? warp : warp - query_warps - is_value * key_warps); /* among its kind */
    int head = (is_query ? 0 : p.heads + is_value * p.kv_heads) + first;
    Bf16 *values = p.qkv + (size_t)row * p.stride + head * p.head_dim;
    HeadRun<Bf16> from = {.values = values,
                          .width = p.head_dim,
                          .count = (is_query ? p.heads : p.kv_heads) - first,
                          .step = p.head_dim,
                          .transforms = !is_value};
    Destination to = {.values = values, .head_step = p.head_dim};
    if (!is_query)
        to = cache_destination(p.cache, p.cache_indices, row, first, is_value * p.head_dim,
                               is_value ? p.value_factor : p.key_factor);
    Norm norm = is_query ? p.q_norm : p.k_norm;
    norm_and_rotate<PAIRS, HEADS, INT8>(from, is_value ? Norm{} : norm, is_value ? Rotation{} : p.rotation,
                                        row, to);
}

/* Calls f with the heads of a warp, and whether the cache is INT8, as constants. */
template <typename F> static void with_store_shape(int rows, const CacheView &cache, F f) {
    with_index<2>(cache.scales_at != 0, [&](auto int8) {
        if (store_heads_per_warp(rows) == 1) return f(std::integral_constant<int, 1>(), int8);
        f(std::integral_constant<int, STORE_HEADS>(), int8);
    });
}

void launch_store_kv(const Launch *launch, const StoreKv *p) {
    with_store_shape(p->count, p->cache, [&](auto heads, auto int8) {
        if (p->head_dim <= 128)
            launch_kernel<store_kv<2, heads.value, int8.value>>(launch, *p);
        else
            launch_kernel<store_kv<MAX_HEAD_DIM / 64, heads.value, int8.value>>(launch, *p);
    });
}

template <int HEADS, bool INT8> static __global__ void store_latent(const StoreLatent p) {
    store_latent_block<HEADS, INT8>(p, blockIdx.x);
}

void launch_store_latent(const Launch *launch, const StoreLatent *p) {
    with_store_shape(p->count, p->cache, [&](auto heads, auto int8) {
        launch_kernel<store_latent<heads.value, int8.value>>(launch, *p);
    });
}

template <int TOKENS>
static __global__ void __launch_bounds__(32 * REGISTER_GEMV_WARPS, 2)
    absorb_and_store(const Gemm gemm, const RegisterGemvGrid grid, const StoreLatent store) {
    if (blockIdx.x < grid.blocks)
        register_gemv_block<TOKENS, false>(gemm, grid, blockIdx.x);
    else if (!store.cache.scales_at)
        store_latent_block<1, false>(store, blockIdx.x - grid.blocks);
    else
        store_latent_block<1, true>(store, blockIdx.x - grid.blocks);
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
    int page = page_table(&p.slots, p.slot, p.cache.group)[position / KV_PAGE_TOKENS];
    const uint8_t *record = record_at(p.cache, page, kv_head, position % KV_PAGE_TOKENS);
    int chunk = index % chunks;
    uint4 *out = (uint4 *)p.out + index;
    if (p.cache.value_bytes == sizeof(Bf16)) {
        *out = ((const uint4 *)record)[chunk];
        return;
    }
    with_code_type(p.cache, [&](auto type) {
        constexpr CacheType TYPE = decltype(type)::value;
        uint32_t scales =
            TYPE == CACHE_INT8 ? *scales_at(p.cache, page, kv_head, position % KV_PAGE_TOKENS) : 0;
        Widener<TYPE> widener(scale_pair(scales, scales, 8 * chunk >= p.cache.first_part));
        *out = widen(widener, ((const uint2 *)record)[chunk]);
    });
}

void launch_gather_kv(const Launch *launch, const GatherKv *p) { launch_kernel<gather_kv>(launch, *p); }
