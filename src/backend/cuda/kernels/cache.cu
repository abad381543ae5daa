#include "backend/cuda/kernels/cache.h"
#include "backend/cuda/kernels/device.cuh"

/* Value i of a rotated head in the step's row `row`; value(j) gives those of the head before. */
template <typename Value> DEVICE float rotated(const Rotation &rotation, int row, int i, Value value) {
    if (i >= rotation.dims) return value(i);
    int half = rotation.dims / 2;
    bool second = rotation.interleaved ? i % 2 : i >= half;
    int distance = rotation.interleaved ? 1 : half;
    float2 turn = rotation.turns[row * half + (rotation.interleaved ? i / 2 : i - second * half)];
    return value(i) * turn.x + (second ? value(i - distance) : -value(i + distance)) * turn.y;
}

DEVICE Bf16 *find_record(const CacheView &cache, const int32_t *places, int row, int kv_head) {
    int place = places[row * MAX_CACHE_GROUPS + cache.group];
    return cache.records + place / PAGE_TOKENS * cache.page_step +
           (kv_head * PAGE_TOKENS + place % PAGE_TOKENS) * cache.record_values;
}

/* A vector as its norm leaves it. `sum` adds over the `team` threads, of which this is number `member`. */
template <typename T> struct Normed {
    const T *values;
    const float *weight = nullptr;
    float mean = 0, factor = 1;

    template <typename Sum>
    __device__ __forceinline__ Normed(const Norm &norm, const T *from, int count, int member, int team,
                                      Sum sum)
        : values(from) {
        if (norm.kind == NORM_NONE) return;
        float squares = 0;
        if (norm.kind == NORM_LAYER) {
#pragma unroll 1
            for (int i = member; i < count; i += team) mean += widen(values[i]);
            mean = sum(mean) / count;
        }
#pragma unroll 2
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

/* For each row, a block for the latent, and then a warp for the rotary key and for each query. */
static __global__ void store_latent(const StoreLatent p) {
    release_successor();
    int row = blockIdx.x, head = ((blockIdx.y - 1) * blockDim.x + threadIdx.x) / 32, dims = p.rotation.dims;
    const float *latent = p.latents + (size_t)row * p.latent_stride;
    if (blockIdx.y == 0) {
        Bf16 *record = find_record(p.cache, p.places, row, 0);
        Normed normed(p.norm, latent, p.latent_dim, threadIdx.x, blockDim.x,
                      [](float value) { return block_sum(value); });
#pragma unroll 2
        for (int i = threadIdx.x; i < p.latent_dim; i += blockDim.x) record[i] = narrow(normed(i));
    } else if (head <= p.heads) {
        size_t query = (size_t)row * p.heads + head;
        Bf16 *from = p.q + query * (p.plain_dim + dims) + p.plain_dim;
        Bf16 *to = head < p.heads ? p.absorbed + query * (p.latent_dim + dims)
                                  : find_record(p.cache, p.places, row, 0);
        auto value = [&](int i) { return head < p.heads ? widen(from[i]) : latent[p.latent_dim + i]; };
#pragma unroll 1
        for (int i = threadIdx.x % 32 * 2; i < dims; i += 64) {
            uint32_t pair =
                narrow_pair(rotated(p.rotation, row, i, value), rotated(p.rotation, row, i + 1, value));
            *(uint32_t *)(to + p.latent_dim + i) = pair;
            if (p.rotates_q && head < p.heads) __syncwarp(), *(uint32_t *)(from + i) = pair;
        }
    }
    await_inputs();
}

void launch_store_latent(const Gpu *gpu, const StoreLatent *p) {
    launch(gpu, store_latent, dim3(p->count, 1 + CEIL_DIV(p->heads + 1, 8)), 256, 0, *p);
}

/* A thread for 16 bytes. */
static __global__ void gather(const Gather p) {
    enter_kernel();
    int index = blockIdx.x * blockDim.x + threadIdx.x, chunks = p.cache.record_values / 8;
    int kv_head = index / chunks % p.kv_heads, position = p.first + index / chunks / p.kv_heads;
    if (position >= p.first + p.count) return;
    int page = p.slots.pages[((size_t)p.slot * p.slots.groups + p.cache.group) * p.slots.table_pages +
                             position / PAGE_TOKENS];
    const uint4 *records = (const uint4 *)(p.cache.records + page * p.cache.page_step);
    ((uint4 *)p.out)[index] =
        records[(kv_head * PAGE_TOKENS + position % PAGE_TOKENS) * chunks + index % chunks];
}

void launch_gather(const Gpu *gpu, const Gather *p) {
    launch(gpu, gather, CEIL_DIV(p->count * p->kv_heads * p->cache.record_values / 8, 256), 256, 0, *p);
}
