/* The paged cache, and the kernels that norm, rotate and store a step's keys and values.
 *
 * A page is [layer][KV head][PAGE_TOKENS] records. A record is a key and then a value, or a latent and then
 * its rotary key. */
#pragma once

#include "backend/cuda/kernels/matmul.h"
#include "backend/cuda/kernels/slots.h"

C_BEGIN

enum { MAX_LATENT_DIM = 512, MAX_LATENT_ROTARY_DIM = 64, MAX_LATENT_KEY_DIM = 576 };

/* One layer's part of the cache. */
typedef struct {
    uint8_t *records;  /* of page 0 */
    size_t page_step;  /* values from a page to the next */
    int record_values; /* a multiple of 8 */
    int group;
    int value_bytes; /* 2 for BF16, or 1 for E4M3 */
} CacheView;

typedef struct {
    const float2 *turns; /* from RowFacts */
    int dims;            /* 0 for none */
    bool interleaved;
} Rotation;

typedef struct {
    Bf16 *qkv; /* [count][heads + 2 * kv_heads][head_dim]; the queries are finished in place */
    int count, heads, kv_heads, head_dim;
    Norm q_norm, k_norm;
    Rotation rotation;
    const int32_t *places; /* from RowFacts */
    CacheView cache;
} StoreHeads;

void launch_store_heads(const Gpu *gpu, const StoreHeads *store);

/* Stores each row's record, and rotates the end of each query. */
typedef struct {
    const float *latents; /* a row is the latent and then the rotary key */
    int count, latent_stride, latent_dim;
    Norm norm;
    Rotation rotation;
    const int32_t *places;
    CacheView cache;

    Bf16 *q;        /* [count][heads][nope_dim + rotation.dims] */
    Bf16 *absorbed; /* [count][heads][latent_dim + rotation.dims] */
    int heads, nope_dim;
    bool rotates_q; /* in place as well */
} StoreLatent;

void launch_store_latent(const Gpu *gpu, const StoreLatent *store);

/* The same, beside the product that fills the start of each absorbed query. For a few rows. */
void launch_absorb_and_store(const Gpu *gpu, const Matmul *product, const StoreLatent *store);

/* Copies as BF16 a slot's records of `count` positions from `first` on. */
typedef struct {
    CacheView cache;
    Slots slots;
    int slot, kv_heads, first, count;
    Bf16 *out; /* [count][kv_heads] records */
} Gather;

void launch_gather(const Gpu *gpu, const Gather *gather);
C_END
