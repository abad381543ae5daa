/* What the mma kernels over the paged KV cache share: a ring of stages that all threads fill with cp.async.
 */
#pragma once

#include "backend/cuda/kernels/attention/kv_cache.cuh"
#include "backend/cuda/kernels/attention/paged_work.cuh"

/* A stage holds POSITIONS records, and chunk c of 16 bytes lies at c ^ (row % 8). Smaller heads are padded
 * with zeros. */
template <int KEY_, int VALUE_, int WARPS_, int POSITIONS_, int STAGES_> struct StageShape {
    static constexpr int KEY = KEY_;
    static constexpr int VALUE = VALUE_;
    static constexpr int POSITIONS = POSITIONS_;
    static constexpr int STAGES = STAGES_;
    static constexpr int WARPS = WARPS_;
    static constexpr int THREADS = 32 * WARPS;
    static constexpr bool LATENT = KEY != VALUE;
    static constexpr int ROW_CHUNKS = (LATENT ? KEY : KEY + VALUE) / 8;
    static constexpr int VALUE_CHUNK = LATENT ? 0 : KEY / 8; /* where the value starts in a record */
    static constexpr int ROW_BYTES = 16 * ROW_CHUNKS;
    static constexpr int STAGE_BYTES = POSITIONS * ROW_BYTES;
    static constexpr int RING_BYTES = STAGES * STAGE_BYTES;
};

template <typename S> struct RecordRing : BlockStages<S::POSITIONS> {
    using Stages = BlockStages<S::POSITIONS>;
    using Stages::count, Stages::first_position, Stages::pages, Stages::visible;
    int page; /* of the next stage to be copied, read a stage ahead */
    uint32_t base;

    __device__ __forceinline__ RecordRing(const PagedAttention &p, const BlockWork &work, const void *shared)
        : Stages(p, work), base(shared_address(shared)) {}

    __device__ __forceinline__ uint32_t stage_address(int stage) const {
        return base + stage % S::STAGES * S::STAGE_BYTES;
    }

    /* Fills all the ring but its last stage, and does the PDL wait. Records that earlier steps stored are
     * copied before the wait; a stage with any of this step's is only prefetched into L2. */
    __device__ __forceinline__ void start(const PagedAttention &p, const QueryTile &tile) {
        page = page_of(0);
#pragma unroll 1
        for (int stage = 0; stage < S::STAGES - 1; stage++) {
            if (stage < count && first_position(stage) + S::POSITIONS > tile.position) {
                if (threadIdx.x == 0)
                    prefetch_l2(first_record(p, stage),
                                S::POSITIONS * p.cache.record_values * p.cache.value_bytes);
                pdl_wait();
            }
            copy(p, stage);
        }
        pdl_wait();
    }

    /* Returns the stage's address once it has landed, and refills the memory of the one before. */
    __device__ __forceinline__ uint32_t acquire(const PagedAttention &p, int stage) {
        cp_async_wait<S::STAGES - 2>();
        if (p.cache.value_bytes == 1) convert_fp8(stage);
        __syncthreads(); /* every thread's copies have landed, and no warp still reads the stage before */
        copy(p, stage + S::STAGES - 1);
        return stage_address(stage);
    }

  private:
    __device__ __forceinline__ int page_of(int stage) const {
        return pages[first_position(min(stage, count - 1)) / KV_PAGE_TOKENS];
    }

    __device__ __forceinline__ const uint8_t *first_record(const PagedAttention &p, int stage) const {
        return record_at(p.cache, page, blockIdx.x, first_position(stage) % KV_PAGE_TOKENS);
    }

    /* Eight threads take a record, a chunk each at a time. This is the thread's first. */
    static constexpr int ROW_STEP = S::THREADS / 8;
    __device__ __forceinline__ uint32_t own_chunk(int stage) const {
        int row = threadIdx.x / 8;
        return per_thread_address(
            stage_address(stage) +
            keep_in_register(row * S::ROW_BYTES + ((threadIdx.x % 8) ^ (row % 8)) * 16));
    }

    /* Records that no query sees become zeros: a page may hold anything there, and 0 * NaN is NaN. */
    template <typename Value>
    __device__ __forceinline__ void copy_values(const PagedAttention &p, int stage) const {
        int row = threadIdx.x / 8;
        int dim = threadIdx.x % 8 * 8;
        int position = first_position(stage) + row;
        const Value *record = (const Value *)first_record(p, stage) + row * p.cache.record_values + dim;
        uint64_t policy = cache_policy(p.read_once);
        uint32_t to = own_chunk(stage);
#pragma unroll
        for (int i = 0; i < S::POSITIONS; i += ROW_STEP, record += ROW_STEP * p.cache.record_values) {
            int valid_cols =
                position + i >= visible.low && position + i <= visible.high ? p.shape.key_dim - dim : 0;
#pragma unroll
            for (int col = 0; col < 8 * S::ROW_CHUNKS; col += 64) {
                const Value *from = record + col % S::KEY + col / S::KEY * p.shape.key_dim;
                if (sizeof(Value) == 1)
                    cp_async_8(to + i * S::ROW_BYTES + 2 * col, from, col % S::KEY < valid_cols);
                else
                    cp_async(to + i * S::ROW_BYTES + 2 * col, from, col % S::KEY < valid_cols, policy);
            }
        }
    }

    __device__ __forceinline__ void copy(const PagedAttention &p, int stage) {
        if (stage < count) {
            if (p.cache.value_bytes == 1)
                copy_values<uint8_t>(p, stage);
            else
                copy_values<Bf16>(p, stage);
            page = page_of(stage + 1);
        }
        cp_async_commit();
    }

    /* FP8 lands in the first half of each chunk. A thread converts only its own, so it needs no barrier. */
    __device__ __forceinline__ void convert_fp8(int stage) const {
        auto own = (uint8_t *)__cvta_shared_to_generic(own_chunk(stage));
#pragma unroll 1
        for (int i = 0; i < S::POSITIONS; i += ROW_STEP, own += ROW_STEP * S::ROW_BYTES) {
#pragma unroll
            for (int at = 0; at < S::ROW_BYTES; at += 128)
                *(uint4 *)(own + at) = fp8_to_bf16(*(uint2 *)(own + at));
        }
    }
};

/* The values of 16 positions from 16 * step on, as the B operands of the mma tiles `tile` and `tile` + 1. */
template <typename S> DEVICE void load_values(uint32_t (&b)[4], uint32_t stage, int step, int tile) {
    int lane = threadIdx.x % 32;
    int chunk = S::VALUE_CHUNK + tile + lane / 16;
    ldmatrix_trans(b, stage + (16 * step + lane % 16) * S::ROW_BYTES + (chunk ^ (lane % 8)) * 16);
}
