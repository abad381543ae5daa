/* A program lowered to the GPU: each operation with its weights and vectors in device memory. */
#pragma once

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/weights.h"

typedef struct {
    Projection qkv;
    Weights o;
    Norm q_norm, k_norm;
    int rope; /* index into Network.ropes */
} GqaLayer;

/* kv_b's key half is multiplied into the queries and its value half into the results, so attention runs on
 * the latents themselves. */
typedef struct {
    Projection down; /* q_a, then kv_a */
    Weights q_b, keys, values, o;
    Weights expander; /* kv_b as it is, if there can be long chunks */
    Norm q_norm, kv_norm;
    int rope;
} MlaLayer;

typedef struct {
    Weights router;
    const float *choice_bias;
    MlpWeights experts, shared;
} MoeLayer;

typedef struct {
    Weights matrix;
    Norm embed_norm;
} EhProjLayer;

typedef struct {
    const Op *op;
    Norm norm;
    bool reorders; /* a matrix that reads the normed input has a column order */
    union {
        struct {
            Weights table; /* the embedding, or the head */
            const int32_t *order;
        };
        GqaLayer gqa;
        MlaLayer mla;
        MlpWeights mlp;
        MoeLayer moe;
        EhProjLayer eh_proj;
    };
} Layer;

/* The most scratch that any layer needs for one row of a step, in values. */
typedef struct {
    int work[3], reordered;
    int experts, top_k;
    int expanded; /* for a position of a long chunk's context */
} RowNeeds;

typedef struct {
    const Program *program;
    Layer *layers;            /* the program's operations, and then its draft operations */
    AttentionShape attention; /* the same in every layer */
    Rope ropes[MAX_ROPES];
    int rope_count;
    RowNeeds needs;
} Network;

/* Takes the memory and notes the uploads. False if the kernels cannot run this program. Either way, the
 * caller frees network->layers. */
bool network_lower(Network *network, const Program *program, Uploader *uploader, Error *error);
