/* A program lowered to the GPU: each operation with its matrices and vectors at their device addresses. */
#pragma once

#include "backend/cuda/kernels/delta/delta_rule.h"
#include "backend/cuda/plan/attention_tiles.h"
#include "backend/cuda/plan/offload.h"
#include "backend/cuda/plan/weights.h"

typedef struct {
    Projection qkv; /* and then any gate */
    GpuMatrix o;
    Norm q_norm, k_norm;
    int rope; /* index into GpuModel.ropes */
} GpuGqa;

/* Its other matrices are part of GpuMla.down. */
typedef struct {
    GpuMatrix q;
    Norm k_norm;
    const float *k_bias, *gate_bias;
    float *rings; /* as in PoolKeys; the plan places them */
} GpuIndexer;

/* kv_b's key half is absorbed into the queries and its value half applied to the results, so paged attention
 * runs on the latents themselves. */
typedef struct {
    Projection down; /* q_a, kv_a, and then any indexer's k, gate and head weights */
    GpuMatrix q_b, keys, values, o;
    GpuMatrix kv_b; /* whole, if there can be long chunks */
    Norm q_norm, kv_norm;
    int rope;
    GpuIndexer indexer;
} GpuMla;

/* With channel decays, the gate and the decays are low-rank. The first halves of both then take the gate's
 * place among the inputs, and the logits are only beta's. */
typedef struct {
    Projection inputs; /* qkv, then the gate */
    Projection logits; /* decay, then beta */
    GpuMatrix decay_up, gate_up;
    GpuMatrix o;
    Norm o_norm;
    int index; /* among the model's recurrent layers */
} GpuDelta;

/* What all recurrent layers share. */
typedef struct {
    DeltaShape shape;
    int count;
    const DeltaWeights *weights; /* on the GPU, by index */
} GpuDeltas;

/* A shared expert's gate is one more row of the router if their formats allow, and else a matrix of its own.
 */
typedef struct {
    GpuMatrix router, shared_gate;
    int shared_gate_at; /* among a token's logits */
    const float *choice_bias;
    GpuMlp experts, shared;
    const OffloadedLayer *offloaded; /* or NULL */
} GpuMoe;

typedef struct {
    GpuMatrix matrix;
    Norm embed_norm;
} GpuEhProj;

typedef struct {
    GpuMatrix matrix;
    StreamMixer rest; /* without the matrix */
} GpuMixer;

typedef struct {
    const Op *op;
    Norm norm;
    GpuMixer mixer;
    bool permutes_input;    /* a matrix that reads the normed input has a column order */
    bool next_shares_input; /* as in a parallel block */
    union {
        struct {
            GpuMatrix table; /* the embedding, or the head */
            const int32_t *order;
        };
        GpuGqa gqa;
        GpuMla mla;
        GpuDelta delta;
        GpuMlp mlp;
        GpuMoe moe;
        GpuEhProj eh_proj;
    };
} GpuLayer;

typedef struct {
    const Program *program;
    GpuLayer *layers;        /* the program's operations, and then its draft operations */
    AttentionKind attention; /* of every layer, since a program has one width of cache */
    GpuDeltas deltas;
    Rope ropes[MAX_ROPES];
    int rope_count;
    bool has_experts;
    GpuOffload offload;
} GpuModel;

/* False if the kernels cannot run this program. Either way, the caller frees model->layers and closes
 * model->offload. `host_block` is as for offload_open. */
bool gpu_model_lower(GpuModel *model, const Program *program, const Gpu *gpu, const Limits *limits,
                     Uploads *uploads, void *host_block, Error *error);
