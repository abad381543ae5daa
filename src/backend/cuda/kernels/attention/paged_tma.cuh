/* What the wgmma kernels over the paged KV cache share: whole pages brought by TMA, their mask, and the copy
 * of a tile's queries. Operands lie in pieces of 64 columns.
 *
 * Past a sequence's end a page may hold anything, and 0 * NaN is NaN. So the last page is loaded from a row
 * before its first: TMA then fills the start of the tile with zeros, and the tile ends with the last record.
 */
#pragma once

#include "backend/cuda/kernels/attention/paged_work.cuh"
#include "backend/cuda/kernels/common/hopper.cuh"

/* The layer's records as [plane][KV_PAGE_TOKENS][record_values], with a plane for each KV head of a page. */
static inline CUtensorMap make_cache_map(const CacheView &cache) {
    constexpr cuuint64_t MAX_PLANES = 1 << 26; /* more than any GPU's memory holds */
    cuuint64_t record_bytes = cache.record_values * sizeof(Bf16);
    cuuint64_t sizes[3] = {(cuuint64_t)cache.record_values, KV_PAGE_TOKENS, MAX_PLANES};
    cuuint64_t strides[2] = {record_bytes, KV_PAGE_TOKENS * record_bytes};
    return encode_tensor_map(cache.records, 3, sizes, strides, KV_PAGE_TOKENS);
}

#if HOPPER_CODE
/* The rows of zeros before the records of the page that starts at position `first`. */
DEVICE int zero_rows(const VisibleRange &visible, int first) {
    if (first + KV_PAGE_TOKENS <= visible.low) return KV_PAGE_TOKENS;
    return min(max(first + KV_PAGE_TOKENS - 1 - visible.high, 0), KV_PAGE_TOKENS);
}

/* The page that starts at position `first`. Outside the visible range the table is stale, and any page does.
 */
DEVICE int read_page(const int32_t *pages, const VisibleRange &visible, int first) {
    return pages[min(max(first, visible.low), visible.high) / KV_PAGE_TOKENS];
}

/* For a loader whose stages are single pages. */
struct PageCursor {
    BlockStages<KV_PAGE_TOKENS> stages;
    int first_new; /* the first position that the kernels before may still be storing */
    int page;      /* of the next stage, read a stage ahead */

    __device__ __forceinline__ PageCursor(const PagedAttention &p, const BlockWork &work)
        : stages(p, work), first_new(share_last(p.shape.share, work.tile.position)), page(page_of(0)) {}

    __device__ __forceinline__ int page_of(int stage) const {
        return read_page(stages.pages, stages.visible, stages.first_position(stage));
    }
};

template <int RECORD_VALUES> DEVICE int planes_per_page(const CacheView &cache) {
    return (int)(cache.page_step / (KV_PAGE_TOKENS * RECORD_VALUES));
}

/* The causal mask and the window, for a lane's two queries. */
struct PageMask {
    int positions[2];

    /* `index` is the first one's in the tile. */
    __device__ __forceinline__ PageMask(const PagedAttention &p, const QueryTile &tile, int index)
        : positions{Query(p, tile, 0, index).position, Query(p, tile, 0, index + 8).position} {}

    /* For the scores of a stage that starts at `first`. Only stages at either end of the range need it. */
    template <int TILES>
    __device__ __forceinline__ void apply(const PagedAttention &p, const VisibleRange &visible, int first,
                                          float (&scores)[TILES][4]) const {
        constexpr int PAGE_TILES = KV_PAGE_TOKENS / 8;
        if (first + 8 * TILES <= positions[0] && !(p.window && first <= visible.high - p.window)) return;
        unsigned window = p.window ? p.window : INT32_MAX;
#pragma unroll
        for (int page = 0; page < TILES / PAGE_TILES; page++, first += KV_PAGE_TOKENS) {
            int offset = threadIdx.x % 4 * 2 - zero_rows(visible, first); /* of the lane's first record */
#pragma unroll
            for (int i = 0; i < 4 * PAGE_TILES; i++) {
                int record = offset + i / 4 * 8 + i % 2;
                if (record < 0 || (unsigned)(positions[i % 4 / 2] - first - record) >= window)
                    scores[page * PAGE_TILES + i / 4][i % 4] = -INFINITY;
            }
        }
    }
};

/* A warp copies its 16 queries, from the tile's `first` on, to the rows from `row` on of PIECES pieces, whose
 * addresses piece(i) gives. Those past the tile's last become zeros. They have landed when it returns. */
template <int PIECES, typename Piece>
DEVICE void copy_queries(const PagedAttention &p, const BlockWork &work, int first, int row, Piece piece) {
    int lane = threadIdx.x % 32;
    const Bf16 *from[4];
#pragma unroll
    for (int i = 0; i < 4; i++)
        from[i] = Query(p, work.tile, work.kv_head, first + 4 * i + lane / 8).in(p) + lane % 8 * 8;
    pdl_wait();
#pragma unroll
    for (int i = 0; i < 4; i++) {
        int own = 4 * i + lane / 8;
        int offset = (row + own) * 128 + ((lane % 8) ^ (own % 8)) * 16;
#pragma unroll
        for (int j = 0; j < PIECES; j++)
            cp_async(piece(j) + offset, from[i] + 64 * j, first + own < work.tile.count);
    }
    cp_async_commit();
    cp_async_wait<0>();
    __syncwarp(); /* the other lanes' copies have landed too */
}
#endif
