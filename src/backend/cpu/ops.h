/* The operations of a Program. Each has a `plan`, which lists its weights and states its scratch needs, and a
 * `run`, which adds its result for a pass to the residual stream. */
#pragma once

#include "backend/cpu/attention.h"
#include "backend/cpu/gemm.h"
#include "backend/cpu/indexer.h"

typedef struct {
    const Gqa *op;
    const Packed *q, *k, *v, *o;
    const Packed *gate; /* or NULL */
    Attention attention;
} GqaLayer;

GqaLayer gqa_plan(Context *context, const Gqa *op);
void gqa_run(const Context *context, const GqaLayer *layer, const Pass *pass);

typedef struct {
    const Mla *op;
    const Packed *q_a, *q_b, *kv_a, *o;
    const Packed **value_halves; /* [heads] */
    /* The key halves of kv_b are used transposed, so they are kept like the cache instead of packed. */
    uint8_t *key_halves;    /* [heads][nope_dim][latent_dim] stored values */
    const void **key_pages; /* for each head, every PAGE_TOKENS-th row of its half */
    Attention attention;
    IndexerLayer indexer; /* if the operation has one */
} MlaLayer;

MlaLayer mla_plan(Context *context, const Mla *op);
size_t mla_key_bytes(const Context *context, const MlaLayer *layer);
void mla_load(const Context *context, MlaLayer *layer); /* reads the key halves */
void mla_run(const Context *context, const MlaLayer *layer, const Pass *pass);
void mla_close(MlaLayer *layer);

enum { QKV_PARTS = 3 };

typedef struct {
    const Delta *op;
    const Packed *qkv[QKV_PARTS]; /* one matrix and NULLs, or three */
    const Packed *decay, *beta, *gate, *o;
    const Packed *decay_down, *gate_down; /* or NULL */
    size_t kept_at;                       /* in a row of Slot.kept_inputs */
} DeltaLayer;

DeltaLayer delta_plan(Context *context, const Delta *op);

/* The pass has all of the rows of a slot that verifies, or none. */
void delta_run(const Context *context, const DeltaLayer *layer, const Pass *pass);

/* Moves the state of such a slot past its first `rows` rows, which began at `position`. */
void delta_accept(const Context *context, const DeltaLayer *layer, Slot *slot, int position, int rows);

typedef struct {
    const Mlp *op;
    const Packed *gate, *up, *down;
} MlpLayer;

MlpLayer mlp_plan(Context *context, const Mlp *op);
void mlp_run(const Context *context, const MlpLayer *layer, const Pass *pass);

/* y = silu(gate x) * up x */
CpuGemm mlp_activation(const MlpLayer *layer, Floats x, Floats y);

typedef struct {
    const Moe *op;
    const Packed *router;
    MlpLayer *experts; /* [moe_local_experts] */
    MlpLayer shared;
    const Packed *shared_gate; /* or NULL */
} MoeLayer;

MoeLayer moe_plan(Context *context, const Moe *op);
void moe_run(const Context *context, const MoeLayer *layer, const Pass *pass);
void moe_close(MoeLayer *layer);

typedef struct {
    const EhProj *op;
    const Packed *embedding, *matrix;
} EhProjLayer;

EhProjLayer eh_proj_plan(Context *context, const EhProj *op, const Packed *embedding);
void eh_proj_run(const Context *context, const EhProjLayer *layer,
                 const Pass *pass); /* replaces the stream */

enum { HEAD_ROWS = 24 }; /* whose logits are held at once */

typedef struct {
    const Head *op;
    const Packed *matrix;
} HeadLayer;

/* A row that yields a TokenLogprob. */
typedef struct {
    int row;              /* of the step */
    int score;            /* of the result */
    bool samples;         /* samples the next token instead of finding it in the history */
    int top;              /* as in Entry */
    const uint32_t *mask; /* or NULL */
} ScoredRow;

/* `known` is reused if it holds the same matrix, as the embedding of a tied head does. */
HeadLayer head_plan(Context *context, const Head *op, const Packed *known);

/* `step` is all rows of the step, not yet normed. Fills `count` scores, and max_top alternatives for each.
 * The histories are left alone. */
void head_run(const Context *context, const HeadLayer *layer, const Norm *norm, const Pass *step,
              const ScoredRow *scored, int count, TokenLogprob *scores, TopLogprob *top);

/* For up to HEAD_ROWS rows of the draft operations, not yet normed: writes each one's draft to its history,
 * two positions on. Returns the logits, which hold until the next operation; other ranks' are -inf, and
 * those past the cut mean nothing. */
Floats head_draft(const Context *context, const HeadLayer *layer, const Norm *norm, const Pass *pass,
                  int cut);
