#include "backend/cuda/kernels/rotate.cuh"

DEVICE Bf16 *find_record(const CacheView &cache, const int32_t *places, int row, int kv_head) {
    int place = places[row * MAX_CACHE_GROUPS + cache.group];
    return cache.records + place / PAGE_TOKENS * cache.page_step +
           (kv_head * PAGE_TOKENS + place % PAGE_TOKENS) * cache.record_values;
}

/* A vector as its norm leaves it. `sum` adds over the `team` threads, of which this is number `member`. */
struct Normed {
    const Bf16 *values;
    const float *weight = nullptr;
    float mean = 0, factor = 1;

    template <typename Sum>
    __device__ __forceinline__ Normed(const Norm &norm, const Bf16 *from, int count, int member, int team,
                                      Sum sum)
        : values(from) {
        if (norm.kind == NORM_NONE) return;
        float squares = 0;
        if (norm.kind == NORM_LAYER) {
            for (int i = member; i < count; i += team) mean += widen(values[i]);
            mean = sum(mean) / count;
        }
#pragma unroll 4
        for (int i = member; i < count; i += team)
            squares += (widen(values[i]) - mean) * (widen(values[i]) - mean);
        factor = rsqrtf(sum(squares) / count + norm.eps);
        weight = norm.weight;
    }

    __device__ __forceinline__ float operator()(int i) const {
        return weight ? (widen(values[i]) - mean) * factor * weight[i] : widen(values[i]);
    }
};

/* A warp for each head of a row. */
static __global__ void store_heads(const StoreHeads p) {
    enter_kernel();
    int row = blockIdx.x, head = blockIdx.y * blockDim.x / 32 + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (head >= p.heads + 2 * p.kv_heads) return;
    Bf16 *from = p.qkv + ((size_t)row * (p.heads + 2 * p.kv_heads) + head) * p.head_dim, *to = from;
    bool is_query = head < p.heads, is_value = head >= p.heads + p.kv_heads;
    if (!is_query)
        to = find_record(p.cache, p.places, row, (head - p.heads) % p.kv_heads) + is_value * p.head_dim;

    Normed normed(is_query   ? p.q_norm
                  : is_value ? Norm{}
                             : p.k_norm,
                  from, p.head_dim, lane, 32, [](float value) { return warp_reduce(value, Add()); });
    Rotation rotation = is_value ? Rotation{} : p.rotation;
    uint32_t pairs[MAX_HEAD_DIM / 64];
#pragma unroll
    for (int j = 0; j < MAX_HEAD_DIM / 64; j++) {
        int i = 64 * j + 2 * lane;
        if (i < p.head_dim)
            pairs[j] = narrow_pair(rotated(rotation, row, i, normed), rotated(rotation, row, i + 1, normed));
    }
    __syncwarp();
#pragma unroll
    for (int j = 0; j < MAX_HEAD_DIM / 64; j++)
        if (64 * j + 2 * lane < p.head_dim) ((uint32_t *)to)[32 * j + lane] = pairs[j];
}

void launch_store_heads(const Gpu *gpu, const StoreHeads *p) {
    launch(gpu, store_heads, dim3(p->count, CEIL_DIV(p->heads + 2 * p->kv_heads, 8)), 256, 0, *p);
}

/* For each row, a block for the query and one for the record. */
static __global__ void store_latent(const StoreLatent p) {
    enter_kernel();
    int row = blockIdx.x;
    bool is_query = blockIdx.y == 0;
    Bf16 *from =
        p.rows + (size_t)row * (p.query_dim + p.latent_dim + p.rotation.dims) + (is_query ? 0 : p.query_dim);
    Bf16 *to = is_query ? from : find_record(p.cache, p.places, row, 0);
    int count = is_query ? p.query_dim : p.latent_dim;
    if (!is_query)
        for (int i = threadIdx.x; i < p.rotation.dims; i += blockDim.x)
            to[count + i] =
                narrow(rotated(p.rotation, row, i, [&](int j) { return widen(from[count + j]); }));
    Normed normed(is_query ? p.q_norm : p.kv_norm, from, count, threadIdx.x, blockDim.x,
                  [](float value) { return block_sum(value); });
#pragma unroll 4
    for (int i = threadIdx.x; i < count; i += blockDim.x) to[i] = narrow(normed(i));
}

void launch_store_latent(const Gpu *gpu, const StoreLatent *p) {
    launch(gpu, store_latent, dim3(p->count, 2), 256, 0, *p);
}
