/* Causal attention of one sequence's rows over a stretch of its positions, whose keys and values lie in a
 * plain array. A longer context takes several launches, each of which adds to the results of the one before.
 */
#pragma once

#include "backend/cuda/kernels/launch.h"

C_BEGIN

enum { COMMON_KEY_DIM = 64 };

typedef struct {
    int heads, kv_heads, dim; /* queries, keys and values are equally wide */
    float score_scale;
    int window; /* 0 for none */

    const Bf16 *q; /* [rows][heads][dim] */
    int q_stride, rows, position;

    const Bf16 *kv; /* [count][kv_heads]: a key, then a value */
    int first, count;
    const Bf16
        *common_key; /* [count][COMMON_KEY_DIM]: the end of every head's key, which kv lacks; or NULL */
    int common_stride;

    Bf16 *out;     /* [rows][heads][dim] */
    float *levels; /* [rows][heads]: the logarithm of the weight that `out` stands for */
    bool resumes;  /* both hold the results of other positions */
} FlatAttention;

bool has_flat_attention(const Gpu *gpu, int dim);
void launch_flat_attention(const Gpu *gpu, const FlatAttention *attention);
C_END
