/* Causal attention over the paged cache, for both grouped-query and latent layers.
 *
 * A layer's share of a page is a number of planes [PAGE_TOKENS][key_dim]. KV head h has its keys in plane h
 * and its values at the start of the vectors of plane value_plane + h. Planes that hold only keys are
 * transposed. An INT8 cache ends with [PAGE_TOKENS] scales for each plane, and a latent's plane has a second
 * such row for its rotary keys. */
#pragma once

#include "backend/cpu/context.h"

typedef struct {
    CacheSlice cache;
    int heads, kv_heads;
    int key_dim, value_dim;
    int value_plane;
    float score_scale;
    float k_scale, v_scale; /* of an FP8 cache; equal if keys and values share a plane */
    const Indexer *indexer; /* or NULL; only with one plane, and indexer_choose must have run on the pass */
} Attention;

void attention_plan(Context *context, const Attention *attention);

/* Each rotated key and query, or rotary end of one, goes through this. */
void attention_transform(const Context *context, float *x, int count);

/* Caches key_dim values of a row. */
void attention_store(const Context *context, const Attention *attention, Row row, int plane, const float *x);

/* Rows of `queries` are [heads][key_dim] and rows of `out` [heads][value_dim]. The pass is already stored.
 * With a split cache, `out` is for the rank's own positions, until attention_merge_shares. */
void attention_run(const Context *context, const Attention *attention, const Pass *pass, Floats queries,
                   Floats out);

/* With a split cache, all ranks call it next. Rows of `results` are [heads][width]: any linear map of each
 * head's `out`. They become those of attention over all positions. */
void attention_merge_shares(const Context *context, const Attention *attention, Floats results, int width);
