/* What both kernels over the paged KV cache do around their arithmetic: find a block's queries and positions,
 * bring records into a ring of stages, and write the results. The grid is (tiles, KV heads, splits). */
#pragma once

#include "backend/cuda/kernels/attention/kv_cache.cuh"
#include "backend/cuda/kernels/attention/paged.h"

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

/* The positions that a tile's queries see.
 * Stage s falls to split s % splits, whatever else the tile holds. */
struct VisibleRange {
    int low, high; /* both included */
    int first_stage, stages;

    __device__ __forceinline__ VisibleRange(const PagedAttention &p, const QueryTile &tile, int positions) {
        int group = p.shape.heads / p.shape.kv_heads;
        low = p.window ? max(0, tile.position + tile.first / group - p.window + 1) : 0;
        high = tile.position + (tile.first + tile.count - 1) / group;
        first_stage = low / positions;
        stages = high / positions - first_stage + 1;
    }

    /* From first_stage to the split's own first. It has none unless that is below `stages`. */
    __device__ __forceinline__ int skipped_stages(int split, int splits) const {
        if (!first_stage) return split;
        int distance = split - first_stage % splits;
        return distance < 0 ? distance + splits : distance;
    }
};

/* Query `index` of a tile. Any past the tile's last repeat that one. */
struct Query {
    int row, head, position;

    __device__ __forceinline__ Query(const PagedAttention &p, const QueryTile &tile, int kv_head, int index) {
        int group = p.shape.heads / p.shape.kv_heads;
        int in_line = tile.first + min(index, tile.count - 1);
        row = tile.row + in_line / group;
        position = tile.position + in_line / group;
        head = kv_head * group + in_line % group;
    }

    /* The causal mask and the window, in one comparison. */
    __device__ __forceinline__ bool sees(const PagedAttention &p, int other) const {
        return (unsigned)(position - other) < (p.window ? p.window : INT32_MAX);
    }

    __device__ __forceinline__ const Bf16 *in(const PagedAttention &p) const {
        return p.q + (size_t)row * p.q_stride + head * p.shape.key_dim;
    }

    __device__ __forceinline__ Bf16 *out(const PagedAttention &p) const {
        return p.out + ((size_t)row * p.shape.heads + head) * p.shape.value_dim;
    }
};

/* The last tiles see the most, so they start first. */
DEVICE int own_tile() { return gridDim.x - 1 - blockIdx.x; }

/* The block's stages, numbered from 0. There may be none. */
template <typename S> struct RecordRing {
    VisibleRange visible;
    int first_stage, count;
    int page; /* of the next stage to be copied, read a stage ahead */
    const int32_t *pages;
    uint32_t base;

    __device__ __forceinline__ RecordRing(const PagedAttention &p, const QueryTile &tile, const void *shared)
        : visible(p, tile, S::POSITIONS), base(shared_address(shared)) {
        int splits = gridDim.z;
        int skipped = visible.skipped_stages(blockIdx.z, splits);
        first_stage = visible.first_stage + skipped;
        count = CEIL_DIV(visible.stages - skipped, splits);
        pages = p.slots.pages + ((size_t)tile.slot * p.slots.groups + p.cache.group) * p.slots.table_pages;
    }

    __device__ __forceinline__ int first_position(int stage) const {
        return (first_stage + stage * gridDim.z) * S::POSITIONS;
    }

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
        return record_at(p.cache, page, blockIdx.y, first_position(stage) % KV_PAGE_TOKENS);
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

/* A split's result for a query: VALUE values, already divided by the softmax's sum, and then the log-sum-exp
 * in base 2. Vector 4i + t holds the values 32i + 2t + {0, 1, 8, 9, 16, 17, 24, 25}, as a lane has them. */
template <typename S> struct __align__(32) PartialResult {
    uint4 vectors[S::VALUE / 8];
    float lse;

    DEVICE PartialResult *find(const PagedAttention &p, int tile, int query, int splits, int split) {
        return (PartialResult *)p.partials +
               ((tile * p.shape.kv_heads + blockIdx.y) * S::QUERIES + query) * splits + split;
    }
};

template <typename S>
DEVICE void write_lse(const PagedAttention &p, int index, float running_max, float running_sum) {
    if (gridDim.z > 1)
        PartialResult<S>::find(p, own_tile(), index, gridDim.z, blockIdx.z)->lse =
            running_max + __log2f(running_sum);
}

/* The epilogue: writes to the output, or with several splits to a PartialResult. The tile's query `index` is
 * row lane / 4 + 8 * which of `acc`, which starts at the value `first_dim`. */
template <typename S, int TILES>
DEVICE void write_values(const PagedAttention &p, const QueryTile &tile, int index, int first_dim, int which,
                         const float (&acc)[TILES][4], float running_sum) {
    static_assert(TILES % 4 == 0);
    float factor = running_sum > 0 ? rcp_approx(running_sum) : 0;
    auto pair = [&](int i) { return to_bf16x2(acc[i][2 * which] * factor, acc[i][2 * which + 1] * factor); };
    if (gridDim.z > 1) {
        uint4 *to = PartialResult<S>::find(p, own_tile(), index, gridDim.z, blockIdx.z)->vectors;
#pragma unroll
        for (int i = 0; i < TILES; i += 4)
            to[first_dim / 8 + i + threadIdx.x % 4] = {pair(i), pair(i + 1), pair(i + 2), pair(i + 3)};
        return;
    }
    Bf16 *out = Query(p, tile, blockIdx.y, index).out(p) + first_dim + threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < TILES; i++)
        if (8 * i < p.shape.value_dim - first_dim) *(uint32_t *)(out + 8 * i) = pair(i);
}
