/* The paged KV cache, and the kernels that norm, rotate and store a step's keys and values.
 *
 * A page is [layer][KV head][KV_PAGE_TOKENS] records. A record is a key and then a value, or a latent and
 * then its rotary key. In an INT8 cache, a layer's records are followed by a word for each, with the scales
 * of those two parts. */
#pragma once

#include "backend/cache_type.h"
#include "backend/cuda/kernels/batch/slots.h"
#include "backend/cuda/kernels/gemm/gemv.h"

C_BEGIN

enum { MAX_LATENT_DIM = 512, MAX_LATENT_ROTARY_DIM = 64, MAX_LATENT_KEY_DIM = 576 };

/* One layer's part of the cache. */
typedef struct {
    uint8_t *records;  /* of page 0 */
    size_t page_step;  /* values from a page to the next */
    int record_values; /* a multiple of 8 */
    int group;
    int value_bytes; /* 2 for BF16, or 1 */
    int first_part;  /* the values of a record's key, or of its latent */
    int scales_at;   /* in an INT8 cache, bytes from the layer's records to their scales; otherwise 0 */
} CacheView;

typedef struct {
    const float *cos_sin; /* from RowMetadata */
    int dims;             /* 0 for none */
    bool interleaved;
} Rotation;

/* With many rows a warp takes several heads, so that the rotation is worked out less often. */
enum { STORE_HEADS = 6 };
SHAPE_FUNCTION int store_heads_per_warp(int rows) { return rows < 128 ? 1 : STORE_HEADS; }

/* For each row there are warps for the queries, the keys and the values. */
typedef struct {
    Bf16 *qkv; /* a row starts with [heads + 2 * kv_heads][head_dim]; the queries are normed and rotated in
                  place */
    int count, stride, heads, kv_heads, head_dim;
    Norm q_norm, k_norm;
    Rotation rotation;
    const int32_t *cache_indices; /* from RowMetadata */
    CacheView cache;
    float key_factor, value_factor; /* an FP8 cache holds its values times these */
} StoreKv;

static inline int store_kv_warps(const StoreKv *store) {
    int heads = store_heads_per_warp(store->count);
    return store->count * (CEIL_DIV(store->heads, heads) + 2 * CEIL_DIV(store->kv_heads, heads));
}

void launch_store_kv(const Launch *launch, const StoreKv *store);

/* Stores each row's record, and rotates the end of each query. For each row there are warps for the queries,
 * one for the rotary key and one for the latent. */
typedef struct {
    const float *latents; /* a row is the latent and then the rotary key */
    int count, latent_stride, latent_dim;
    Norm norm;
    Rotation rotation;
    const int32_t *cache_indices;
    CacheView cache;
    float factor; /* an FP8 cache holds its values times this */

    Bf16 *q;        /* [count][heads][nope_dim + rotation.dims] */
    Bf16 *absorbed; /* [absorbed_rows][heads][latent_dim + rotation.dims] */
    int absorbed_rows, heads, nope_dim;
    bool rotates_q; /* in place as well */
} StoreLatent;

static inline int store_latent_warps(const StoreLatent *store) {
    return store->count * (CEIL_DIV(store->heads, store_heads_per_warp(store->count)) + 2);
}

void launch_store_latent(const Launch *launch, const StoreLatent *store);

/* The same in the blocks after those of the GEMV that fills the start of each absorbed query. */
typedef struct {
    RegisterGemv absorb;
    StoreLatent store;
} AbsorbAndStore;

void launch_absorb_and_store(const Launch *launch, const AbsorbAndStore *both);

/* Copies as BF16 a slot's records of `count` positions from `first` on. A thread for 8 values. */
typedef struct {
    CacheView cache;
    GpuSlots slots;
    int slot, kv_heads, first, count;
    Bf16 *out; /* [count][kv_heads] records */
} GatherKv;

void launch_gather_kv(const Launch *launch, const GatherKv *gather);
C_END
