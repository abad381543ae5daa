/* The forms in which a back end keeps the KV cache's values. */
#pragma once

#include <stddef.h>

#include "model/program.h"

typedef enum {
    CACHE_WIDE, /* the back end's own floats: BF16 on a GPU */
    CACHE_FP8,  /* E4M3 codes of the values over their layer's scale, rounded to the nearest, up to 448 */

    /* A value is (code - INT8_CACHE_ZERO) * scale. For each token, a KV head has two BF16 scales: for its key
     * and its value, or for the latent and the rotary key. Each is the largest magnitude over 127.
     *
     * A few of a key's channels are far larger than the rest, and would leave those few levels. So keys and
     * queries, of latent attention only the rotary ones, first go through a Hadamard transform. It is
     * orthogonal, and so changes no score. Sparse attention's pooled keys stay E4M3. */
    CACHE_INT8,
} CacheType;

enum { INT8_CACHE_ZERO = 128, INT8_CACHE_SCALE_BYTES = 4 /* of both */ };

/* The least magnitude that sets a scale, which keeps its reciprocal finite. */
#define INT8_CACHE_LEAST_PEAK 1e-20F

/* The Hadamard transform takes a vector in blocks of the largest power of two that divides it, up to 64. */
#define HADAMARD_BLOCK(width) (((width) | 64) & -((width) | 64))

/* As --kv-cache-dtype spells it. */
static inline const char *cache_type_name(CacheType type) {
    return type == CACHE_FP8 ? "fp8" : type == CACHE_INT8 ? "int8_per_token_head" : "auto";
}

/* What one layer keeps for one token. Its share of a page holds the values, and then any scales. */
static inline size_t cache_token_bytes(const Program *program, CacheType type, size_t wide_value_bytes) {
    return program->cache_width * (type == CACHE_WIDE ? wide_value_bytes : 1) +
           (type == CACHE_INT8 ? (size_t)program->cache_heads * INT8_CACHE_SCALE_BYTES : 0);
}
