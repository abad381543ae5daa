/* Where a slot's records and pooled keys lie. */
#pragma once

#include "backend/cuda/kernels/attention/kv_cache.cuh"
#include "backend/cuda/kernels/sparse/sparse.h"

DEVICE int complete_blocks(const SparseRows &p, int position) { return (position + 1) >> p.block_shift; }

/* As in RowMetadata. */
DEVICE int cache_index(const SparseRows &p, int slot, unsigned position) {
    const int32_t *pages = page_table(&p.slots, slot, p.cache.group);
    return __ldcg(pages + position / KV_PAGE_TOKENS) * KV_PAGE_TOKENS + position % KV_PAGE_TOKENS;
}

DEVICE uint8_t *pooled_key(const SparseRows &p, int slot, int block) {
    unsigned index = cache_index(p, slot, block << p.block_shift);
    return record_at(p.cache, index / KV_PAGE_TOKENS, 0, KV_PAGE_TOKENS) +
           (index % KV_PAGE_TOKENS >> p.block_shift) * p.dim * p.cache.value_bytes;
}
