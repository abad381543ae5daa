#include "backend/cuda/kernels/attention/store.cuh"
#include "backend/cuda/kernels/gemm/gemv_register.cuh"

template <int PAIRS, int HEADS> static __global__ void store_kv(const StoreKv p) {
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
                          .step = p.head_dim};
    Destination to = {.values = values, .head_step = p.head_dim};
    if (!is_query)
        to = cache_destination(p.cache, p.cache_indices, row, first, is_value * p.head_dim,
                               is_value ? p.value_factor : p.key_factor);
    Norm norm = is_query ? p.q_norm : p.k_norm;
    norm_and_rotate<PAIRS, HEADS>(from, is_value ? Norm{} : norm, is_value ? Rotation{} : p.rotation, row,
                                  to);
}

template <int PAIRS> static void launch_store_kv(const Launch *launch, const StoreKv *p) {
    if (store_heads_per_warp(p->count) == 1)
        launch_kernel<store_kv<PAIRS, 1>>(launch, *p);
    else
        launch_kernel<store_kv<PAIRS, STORE_HEADS>>(launch, *p);
}

void launch_store_kv(const Launch *launch, const StoreKv *p) {
    if (p->head_dim <= 128)
        launch_store_kv<2>(launch, p);
    else
        launch_store_kv<MAX_HEAD_DIM / 64>(launch, p);
}

template <int HEADS> static __global__ void store_latent(const StoreLatent p) {
    store_latent_block<HEADS>(p, blockIdx.x);
}

void launch_store_latent(const Launch *launch, const StoreLatent *p) {
    if (store_heads_per_warp(p->count) == 1)
        launch_kernel<store_latent<1>>(launch, *p);
    else
        launch_kernel<store_latent<STORE_HEADS>>(launch, *p);
}

template <int TOKENS>
static __global__ void __launch_bounds__(32 * REGISTER_GEMV_WARPS, 2)
    absorb_and_store(const Gemm gemm, const RegisterGemvGrid grid, const StoreLatent store) {
    if (blockIdx.x < grid.blocks)
        register_gemv_block<TOKENS, false>(gemm, grid, blockIdx.x);
    else
        store_latent_block<1>(store, blockIdx.x - grid.blocks);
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
