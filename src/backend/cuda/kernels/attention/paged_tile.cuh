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
    static constexpr int STAGES_AHEAD = STAGES - 1; /* whose copies are in flight */
    static constexpr int WARPS = WARPS_;
    static constexpr int THREADS = 32 * WARPS;
    static constexpr bool LATENT = KEY != VALUE;
    static constexpr bool KEEPS_CODES = false; /* a shape that does has its own layout, and copy_codes */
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

    /* Starts the first copies, and does the PDL wait. Records that earlier steps stored are
     * copied before the wait; a stage with any of this step's is only prefetched into L2. */
    __device__ __forceinline__ void start(const PagedAttention &p, const QueryTile &tile) {
        page = page_of(0);
#pragma unroll 1
        for (int stage = 0; stage < S::STAGES_AHEAD; stage++) {
            if (stage < count &&
                first_position(stage) + S::POSITIONS > share_last(p.shape.share, tile.position)) {
                if (threadIdx.x == 0)
                    prefetch_l2(first_record(p, stage),
                                S::POSITIONS * p.cache.record_values * p.cache.value_bytes);
                pdl_wait();
            }
            copy(p, stage);
        }
        pdl_wait();
    }

    /* Stages are copied in order. Past the last it copies nothing. */
    __device__ __forceinline__ void copy(const PagedAttention &p, int stage) {
        if (stage < count) {
            if constexpr (S::KEEPS_CODES)
                copy_codes(p, stage);
            else if (p.cache.value_bytes == 1)
                copy_values<uint8_t>(p, stage);
            else
                copy_values<Bf16>(p, stage);
            page = page_of(stage + 1);
        }
        cp_async_commit();
    }

    __device__ __forceinline__ void await_own_copies(const PagedAttention &p, int stage) const {
        cp_async_wait<S::STAGES_AHEAD - 1>();
        if constexpr (!S::KEEPS_CODES) {
            if (p.cache.value_bytes == 1)
                with_code_type(p.cache, [&](auto type) { widen_in_place<decltype(type)::value>(p, stage); });
        }
    }

    /* Returns the stage's address once it has landed, and refills the memory of the one before. */
    __device__ __forceinline__ uint32_t acquire(const PagedAttention &p, int stage) {
        await_own_copies(p, stage);
        __syncthreads(); /* every thread's copies have landed, and no warp still reads the stage before */
        copy(p, stage + S::STAGES_AHEAD);
        return stage_address(stage);
    }

    /* For a lane's two queries. Only stages at either end of the visible range need the mask. */
    template <int TILES>
    __device__ __forceinline__ void mask_scores(const PagedAttention &p, int stage, const Query (&queries)[2],
                                                float (&scores)[TILES][4]) const {
        int first = first_position(stage);
        if (first + S::POSITIONS <= queries[0].position && (!p.window || first > visible.high - p.window))
            return;
#pragma unroll
        for (int i = 0; i < 4 * TILES; i++)
            if (!queries[i % 4 / 2].sees(p, first + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2))
                scores[i / 4][i % 4] = -INFINITY;
    }

  private:
    __device__ __forceinline__ int page_of(int stage) const {
        return pages[first_position(min(stage, count - 1)) / KV_PAGE_TOKENS];
    }

    __device__ __forceinline__ const uint8_t *first_record(const PagedAttention &p, int stage) const {
        return record_at(p.cache, page, blockIdx.x, first_position(stage) % KV_PAGE_TOKENS);
    }

    __device__ __forceinline__ const uint32_t *first_scales(const PagedAttention &p, int stage) const {
        return scales_at(p.cache, page, blockIdx.x, first_position(stage) % KV_PAGE_TOKENS);
    }

    __device__ __forceinline__ void copy_codes(const PagedAttention &p, int stage) const {
        S::copy_codes(stage_address(stage), first_record(p, stage), cache_policy(p.read_once));
        int position = first_position(stage) + threadIdx.x;
        if (S::TYPE == CACHE_INT8 && threadIdx.x < S::POSITIONS)
            copy_scales(stage_address(stage) + S::SCALES_AT + threadIdx.x * INT8_CACHE_SCALE_BYTES,
                        first_scales(p, stage) + threadIdx.x,
                        position >= visible.low && position <= visible.high);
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
            bool valid = position + i >= visible.low && position + i <= visible.high;
            int valid_cols = valid ? p.shape.key_dim - dim : 0;
            if (sizeof(Value) == 1 && p.cache.scales_at)
                copy_scales(to + i * S::ROW_BYTES + 8, first_scales(p, stage) + row + i, valid);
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

    /* Codes land in the first half of each chunk, and any scales in the second half of a thread's first. It
     * widens only its own, so it needs no barrier. Padding may become any finite value: queries are zero
     * there. */
    template <CacheType TYPE>
    __device__ __forceinline__ void widen_in_place(const PagedAttention &p, int stage) const {
        auto own = (uint8_t *)__cvta_shared_to_generic(own_chunk(stage));
        int first_part_cols = S::LATENT ? p.cache.first_part - (int)threadIdx.x % 8 * 8 : S::KEY;
#pragma unroll 1
        for (int i = 0; i < S::POSITIONS; i += ROW_STEP, own += ROW_STEP * S::ROW_BYTES) {
            uint32_t scales = *(uint32_t *)(own + 8);
#pragma unroll
            for (int col = 0; col < 8 * S::ROW_CHUNKS; col += 64) {
                Widener<TYPE> widener(scale_pair(scales, scales, col >= first_part_cols));
                *(uint4 *)(own + 2 * col) = widen(widener, *(uint2 *)(own + 2 * col));
            }
        }
    }
};

/* Where chunk `first` + `more` lies in row lane % 8, if both are in one line of 8 chunks. Whole lines stay
 * out of the swizzle, so they can be an instruction's immediate. */
DEVICE uint32_t chunk_offset(int first, int more) {
    return first / 8 * 128 + ((first % 8 + more) ^ (threadIdx.x % 8)) * 16;
}

/* 16 dimensions of a lane's two queries, as its part of an A operand. */
DEVICE void load_query_operand(const PagedAttention &p, const Query (&queries)[2], int first_dim,
                               uint32_t (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int dim = first_dim + i / 2 * 8;
        const Bf16 *values = queries[i % 2].in(p) + threadIdx.x % 4 * 2;
        a[i] = dim < p.shape.key_dim ? *(const uint32_t *)(values + dim) : 0;
    }
}

/* The values of 16 positions from 16 * step on, as the B operands of the mma tiles `tile` and `tile` + 1. */
template <typename S> DEVICE void load_values(uint32_t (&b)[4], uint32_t stage, int step, int tile) {
    int lane = threadIdx.x % 32;
    ldmatrix_trans(b, stage + (16 * step + lane % 16) * S::ROW_BYTES +
                          chunk_offset(S::VALUE_CHUNK + tile, lane / 16));
}
