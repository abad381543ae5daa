/* What all kernels over the paged KV cache do around their arithmetic: find a block's queries and positions,
 * and write its results. */
#pragma once

#include "backend/cuda/kernels/attention/paged.h"
#include "backend/cuda/kernels/common/primitives.cuh"

/* The positions that a tile's queries see.
 * Stage s falls to split s % splits, whatever else the tile holds. */
struct VisibleRange {
    int low, high; /* both included */
    int first_stage, stages;

    __device__ __forceinline__ VisibleRange(const PagedAttention &p, const QueryTile &tile, int positions) {
        int group = p.shape.heads / p.shape.kv_heads;
        low = p.window ? max(0, tile.position + tile.first / group - p.window + 1) : 0;
        high = share_last(p.shape.share, tile.position + (tile.first + tile.count - 1) / group);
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

    Query() = default;
    __device__ __forceinline__ Query(const PagedAttention &p, const QueryTile &tile, int kv_head, int index) {
        int group = p.shape.heads / p.shape.kv_heads;
        int in_line = tile.first + min(index, tile.count - 1);
        row = tile.row + in_line / group;
        position = share_last(p.shape.share, tile.position + in_line / group);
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

    __device__ __forceinline__ float *lse(const PagedAttention &p) const {
        return p.lse ? p.lse + row * p.shape.heads + head : nullptr;
    }
};

struct BlockWork {
    TileSplit split;
    QueryTile tile;
    int kv_head;
    int partial; /* the block's own, or -1 if it writes the output */

    /* `head` is the block's KV head. The last tiles see the most, so they start first. */
    __device__ __forceinline__ BlockWork(const PagedAttention &p, int head) : kv_head(head) {
        int last_first = gridDim.z - 1 - blockIdx.z;
        split = p.work ? p.work[blockIdx.y]
                       : TileSplit{.tile = last_first,
                                   .split = (int)blockIdx.y,
                                   .splits = (int)gridDim.y,
                                   .partial = last_first * (int)gridDim.y};
        tile = p.tiles[split.tile];
        partial = split.splits > 1 ? split.partial + split.split : -1;
    }
};

/* The block's stages, numbered from 0. There may be none. */
template <int POSITIONS> struct BlockStages {
    VisibleRange visible;
    int first_stage, splits, count;
    const int32_t *pages;

    __device__ __forceinline__ BlockStages(const PagedAttention &p, const BlockWork &work)
        : visible(p, work.tile, POSITIONS), splits(max(1, work.split.splits)) {
        int skipped = visible.skipped_stages(work.split.split, splits);
        first_stage = visible.first_stage + skipped;
        count = work.split.splits ? CEIL_DIV(visible.stages - skipped, splits) : 0;
        pages = page_table(&p.slots, work.tile.slot, p.cache.group);
    }

    __device__ __forceinline__ int first_position(int stage) const {
        return (first_stage + stage * splits) * POSITIONS;
    }
};

/* A split's result for a query: VALUE values, already divided by the softmax's sum, and then the log-sum-exp
 * in base 2.  */
template <int VALUE> struct __align__(32) PartialResult {
    Bf16 values[VALUE];
    float lse;
};

template <typename S>
DEVICE PartialResult<S::VALUE> *find_partial(const PagedAttention &p, int partial, int kv_head, int query) {
    return (PartialResult<S::VALUE> *)p.partials + (partial * p.shape.kv_heads + kv_head) * S::QUERIES +
           query;
}

/* Where the results for one of a tile's queries go: the output, or with several splits a PartialResult. */
struct QueryResult {
    Bf16 *values; /* NULL past the tile's last query */
    float *lse;   /* NULL there too, and if nothing will merge them */

    __device__ __forceinline__ void write_lse(float running_max, float running_sum) const {
        if (lse) *lse = running_max + __log2f(running_sum);
    }

    /* The query is row lane / 4 + 8 * which of `acc`, which starts at the value `first_dim`. The whole warp
     * calls it. */
    template <int TILES>
    __device__ __forceinline__ void write_values(const PagedAttention &p, int first_dim, int which,
                                                 const float (&acc)[TILES][4], float running_sum) const {
        static_assert(TILES % 4 == 0);
        float factor = running_sum > 0 ? rcp_approx(running_sum) : 0;
        auto pair = [&](int i) {
            return to_bf16x2(acc[i][2 * which] * factor, acc[i][2 * which + 1] * factor);
        };
        int dim = first_dim + threadIdx.x % 4 * 8;
        int left = values ? p.shape.value_dim - dim : 0;
#pragma unroll
        for (int i = 0; i < TILES; i += 4) {
            uint4 vector = transpose_quad({pair(i), pair(i + 1), pair(i + 2), pair(i + 3)});
            if (8 * i < left) __stcg((uint4 *)(values + dim + 8 * i), vector);
        }
    }
};

template <typename S>
DEVICE QueryResult find_result(const PagedAttention &p, const BlockWork &work, int index) {
    if (index >= work.tile.count) return {};
    if (work.partial < 0) {
        Query query(p, work.tile, work.kv_head, index);
        return {.values = query.out(p), .lse = query.lse(p)};
    }
    PartialResult<S::VALUE> *partial = find_partial<S>(p, work.partial, work.kv_head, index);
    return {.values = partial->values, .lse = &partial->lse};
}
