/* A block's side of kv_prefetch.h. */
#pragma once

#include "backend/cuda/kernels/attention/kv_cache.cuh"
#include "backend/cuda/kernels/attention/kv_prefetch.h"

/* One thread of each block calls it, in a grid of (blocks, rows). It reads the rows and the page tables.
 *
 * The pages are spread over most of the context. Attention has few stages in flight, so memory would idle
 * again during a run of hits. A short context is left alone. */
DEVICE void prefetch_kv(const KvPrefetch &p) {
    constexpr float COVERED_SHARE = 0.7F;
    if (blockIdx.x >= p.blocks) return;
    BatchRow row = p.rows[blockIdx.y];
    int head_pages = row.position / KV_PAGE_TOKENS * p.kv_heads;
    if (head_pages < p.blocks) return;
    float place = __fdividef(blockIdx.x * gridDim.y + blockIdx.y, p.blocks * gridDim.y);
    int index = (int)(COVERED_SHARE * place * head_pages);
    int page = page_table(&p.slots, row.slot, p.cache.group)[index / p.kv_heads];
    prefetch_l2(record_at(p.cache, page, index % p.kv_heads, 0),
                KV_PAGE_TOKENS * p.cache.record_values * p.cache.value_bytes);
}
