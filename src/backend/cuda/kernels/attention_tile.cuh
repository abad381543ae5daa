/* What both kernels over the paged cache do around their arithmetic: find a block's queries and positions,
 * bring records into a ring of stages, and write the results. The grid is (tiles, KV heads, splits). */
#pragma once

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/records.cuh"

/* A stage holds POSITIONS records, and chunk c of 16 bytes lies at c ^ (row % 8). Smaller heads are padded
 * with zeros. */
template <int KEY_, int VALUE_, int WARPS_, int POSITIONS_, int STAGES_> struct StageShape {
    static constexpr int KEY = KEY_, VALUE = VALUE_, POSITIONS = POSITIONS_, STAGES = STAGES_;
    static constexpr int WARPS = WARPS_, THREADS = 32 * WARPS;
    static constexpr bool LATENT = KEY != VALUE;
    static constexpr int ROW_CHUNKS = (LATENT ? KEY : KEY + VALUE) / 8, VALUE_CHUNK = LATENT ? 0 : KEY / 8;
    static constexpr int ROW_BYTES = 16 * ROW_CHUNKS, STAGE_BYTES = POSITIONS * ROW_BYTES;
    static constexpr int RING_BYTES = STAGES * STAGE_BYTES;
};

/* The positions that a tile's queries see. Stage s falls to split s % splits, whatever else the tile holds.
 */
struct Reach {
    int low, high, first_stage, stages;

    __device__ __forceinline__ Reach(const Attention &p, const QueryTile &tile, int positions) {
        int group = p.shape.heads / p.shape.kv_heads;
        low = p.window ? max(0, tile.position + tile.first / group - p.window + 1) : 0;
        high = tile.position + (tile.first + tile.count - 1) / group;
        first_stage = low / positions, stages = high / positions - first_stage + 1;
    }

    /* From first_stage to the split's own first. It has none unless that is below `stages`. */
    __device__ __forceinline__ int lead(int split, int splits) const {
        if (!first_stage) return split;
        int distance = split - first_stage % splits;
        return distance < 0 ? distance + splits : distance;
    }
};

struct Query {
    int row, head, position;

    __device__ __forceinline__ Query(const Attention &p, const QueryTile &tile, int kv_head, int index) {
        int group = p.shape.heads / p.shape.kv_heads, place = tile.first + min(index, tile.count - 1);
        row = tile.row + place / group, position = tile.position + place / group;
        head = kv_head * group + place % group;
    }

    __device__ __forceinline__ bool sees(const Attention &p, int other) const {
        return (unsigned)(position - other) < (p.window ? p.window : INT32_MAX);
    }

    __device__ __forceinline__ const Bf16 *in(const Attention &p) const {
        return p.q + (size_t)row * p.q_stride + head * p.shape.key_dim;
    }

    __device__ __forceinline__ Bf16 *out(const Attention &p) const {
        return p.out + ((size_t)row * p.shape.heads + head) * p.shape.value_dim;
    }
};

/* The last tiles see the most, so they start first. */
DEVICE int own_tile() { return gridDim.x - 1 - blockIdx.x; }

/* The block's stages, numbered from 0. There may be none. */
template <typename S> struct RecordRing {
    Reach reach;
    int first_stage, count, page;
    const int32_t *pages;
    uint32_t base;

    __device__ __forceinline__ RecordRing(const Attention &p, const QueryTile &tile, const void *shared)
        : reach(p, tile, S::POSITIONS), base(shared_address(shared)) {
        int splits = gridDim.z, lead = reach.lead(blockIdx.z, splits);
        first_stage = reach.first_stage + lead, count = CEIL_DIV(reach.stages - lead, splits);
        pages = p.slots.pages + ((size_t)tile.slot * p.slots.groups + p.cache.group) * p.slots.table_pages;
    }

    __device__ __forceinline__ int first_position(int stage) const {
        return (first_stage + stage * gridDim.z) * S::POSITIONS;
    }

    __device__ __forceinline__ uint32_t place(int stage) const {
        return base + stage % S::STAGES * S::STAGE_BYTES;
    }

    /* Fills all places but the last, and awaits the inputs. What earlier steps stored does not wait. */
    __device__ __forceinline__ void start(const Attention &p, const QueryTile &tile) {
        page = page_of(0);
#pragma unroll 1
        for (int stage = 0; stage < S::STAGES - 1; stage++) {
            if (stage < count && first_position(stage) + S::POSITIONS > tile.position) {
                if (threadIdx.x == 0)
                    prefetch_l2(first_record(p, stage),
                                S::POSITIONS * p.cache.record_values * p.cache.value_bytes);
                await_inputs();
            }
            copy(p, stage);
        }
        await_inputs();
    }

    /* Returns once the stage has landed, and refills the place of the one before. */
    __device__ __forceinline__ uint32_t take(const Attention &p, int stage) {
        await_copies<S::STAGES - 2>();
        if (p.cache.value_bytes == 1) widen(stage);
        __syncthreads();
        copy(p, stage + S::STAGES - 1);
        return place(stage);
    }

  private:
    __device__ __forceinline__ int page_of(int stage) const {
        return pages[first_position(min(stage, count - 1)) / PAGE_TOKENS];
    }

    __device__ __forceinline__ const uint8_t *first_record(const Attention &p, int stage) const {
        return record_at(p.cache, page, blockIdx.y, first_position(stage) % PAGE_TOKENS);
    }

    /* Eight threads take a record, a chunk each at a time. This is the thread's first. */
    static constexpr int ROW_STEP = S::THREADS / 8;
    __device__ __forceinline__ uint32_t own_chunk(int stage) const {
        int row = threadIdx.x / 8;
        return whole_address(place(stage) + settled(row * S::ROW_BYTES + (threadIdx.x % 8 ^ row % 8) * 16));
    }

    /* Records that no query sees become zeros: a page may hold anything there, and 0 * NaN is NaN. */
    template <typename Value>
    __device__ __forceinline__ void copy_values(const Attention &p, int stage) const {
        int row = threadIdx.x / 8, dim = threadIdx.x % 8 * 8, position = first_position(stage) + row;
        const Value *record = (const Value *)first_record(p, stage) + row * p.cache.record_values + dim;
        uint64_t policy = cache_policy(p.read_once);
        uint32_t to = own_chunk(stage);
#pragma unroll
        for (int i = 0; i < S::POSITIONS; i += ROW_STEP, record += ROW_STEP * p.cache.record_values) {
            int real = position + i >= reach.low && position + i <= reach.high ? p.shape.key_dim - dim : 0;
#pragma unroll
            for (int col = 0; col < 8 * S::ROW_CHUNKS; col += 64) {
                const Value *from = record + col % S::KEY + col / S::KEY * p.shape.key_dim;
                if (sizeof(Value) == 1)
                    copy_8_async(to + i * S::ROW_BYTES + 2 * col, from, col % S::KEY < real);
                else
                    copy_async(to + i * S::ROW_BYTES + 2 * col, from, col % S::KEY < real, policy);
            }
        }
    }

    __device__ __forceinline__ void copy(const Attention &p, int stage) {
        if (stage < count) {
            p.cache.value_bytes == 1 ? copy_values<uint8_t>(p, stage) : copy_values<Bf16>(p, stage);
            page = page_of(stage + 1);
        }
        commit_copies();
    }

    /* FP8 lands in the first half of each chunk. A thread widens only its own, so it needs no barrier. */
    __device__ __forceinline__ void widen(int stage) const {
        auto own = (uint8_t *)__cvta_shared_to_generic(own_chunk(stage));
#pragma unroll 1
        for (int i = 0; i < S::POSITIONS; i += ROW_STEP, own += ROW_STEP * S::ROW_BYTES) {
#pragma unroll
            for (int at = 0; at < S::ROW_BYTES; at += 128)
                *(uint4 *)(own + at) = widen_fp8(*(uint2 *)(own + at));
        }
    }
};

/* The values of 16 positions from 16 * step on, as the B operands of the mma tiles `tile` and `tile` + 1. */
template <typename S> DEVICE void load_values(uint32_t (&b)[4], uint32_t stage, int step, int tile) {
    int lane = threadIdx.x % 32, chunk = S::VALUE_CHUNK + tile + lane / 16;
    load_matrices_transposed(b, stage + (16 * step + lane % 16) * S::ROW_BYTES + (chunk ^ lane % 8) * 16);
}

/* A split's result for a query: VALUE values, already divided by their total, and then the total's logarithm.
 * Vector 4i + t holds the values 32i + 2t + {0, 1, 8, 9, 16, 17, 24, 25}, as a lane has them. */
template <typename S> struct __align__(32) Part {
    uint4 vectors[S::VALUE / 8];
    float level;

    DEVICE Part *find(const Attention &p, int tile, int query, int splits, int split) {
        return (Part *)p.parts + ((tile * p.shape.kv_heads + blockIdx.y) * S::QUERIES + query) * splits +
               split;
    }
};

template <typename S> DEVICE void write_level(const Attention &p, int index, float largest, float total) {
    if (gridDim.z > 1)
        Part<S>::find(p, own_tile(), index, gridDim.z, blockIdx.z)->level = largest + __log2f(total);
}

/* The tile's query `index` is row lane / 4 + 8 * which of `sums`, which start at the value `first_dim`. */
template <typename S, int TILES>
DEVICE void write_values(const Attention &p, const QueryTile &tile, int index, int first_dim, int which,
                         const float (&sums)[TILES][4], float total) {
    static_assert(TILES % 4 == 0);
    float factor = total > 0 ? reciprocal(total) : 0;
    auto pair = [&](int i) {
        return narrow_pair(sums[i][2 * which] * factor, sums[i][2 * which + 1] * factor);
    };
    if (gridDim.z > 1) {
        uint4 *to = Part<S>::find(p, own_tile(), index, gridDim.z, blockIdx.z)->vectors;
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
