/* What the families share: reading sizes, opening weights, and the blocks that most of them have.
 * Faults go to the config's Error and building carries on harmlessly, so a family is straight-line code. */
#pragma once

#include "base/arena.h"
#include "checkpoint/checkpoint.h"
#include "model/program.h"

/* Products of a width and a head count fit an int. */
enum {
    MAX_LAYERS = 1024,
    MAX_WIDTH = 1 << 20,
    MAX_HEADS = 1024,
    MAX_VOCAB = 1 << 24,
    MAX_POSITIONS = 1 << 30
};

enum { DRAFT_OPS = 4 }; /* of an MTP layer, as Program.draft_ops lists them */

typedef struct {
    Config config;
    Checkpoint *checkpoint;
    Arena *arena;     /* lives as long as the program */
    const char *stem; /* of the names of tensors, such as "model." */
    int hidden, vocab, layers;
    int max_len; /* RoPE scaling may raise it */
    NormKind norm_kind;
    float norm_eps;
    float norm_offset; /* added to a norm's stored weights */
    float mlp_limit;   /* of every Mlp */
    Op *ops;           /* [2 * layers + 2 + DRAFT_OPS] */
    int op_count;
    bool warned_of_scale;
    int *windows; /* [layers + 1]; 0 shows everything */
} Builder;

/* A tensor's or module's name, held by value. */
typedef struct {
    char text[128];
} Name;

/* "<stem><last>", and "<stem>layers.<layer>.<...>". */
Name model_name(const Builder *builder, const char *last);
Name layer_name(const Builder *builder, int layer, const char *format, ...) PRINTF_LIKE(3);

/* Takes the stem of a text model beside a vision tower, if the checkpoint has that. */
void choose_stem(Builder *builder, Config config);

int read_width(Builder *builder, const char *key);
void use_norm(Builder *builder, NormKind kind, const char *eps_key, double usual_eps);

/* Whether the config's list `key` calls this layer `yes` rather than `no`; `usual` if there is no list. */
bool layer_is(Builder *builder, const char *key, int layer, const char *yes, const char *no, bool usual);

Linear open_linear(Builder *builder, Name module, int rows, int cols, bool bias);
Linear open_output(Builder *builder, Name module, int cols, bool bias); /* one that adds to the residual */
const Matrix *open_gating(Builder *builder, Name module, int rows); /* a small one, never rounded on load */
Norm open_norm(Builder *builder, Name module, int size);
Norm open_head_norm(Builder *builder, Name module, float logit_scale);
Mlp open_mlp(Builder *builder, Name module, int width, bool bias);

/* The exponentials of a stored vector, which holds a delta rule's A_log. */
const float *open_decay_rates(Builder *builder, Name tensor, int heads);

/* `key` may also be spelled num_local_experts. */
int read_expert_count(Config config, const char *key);
Moe open_moe(Builder *builder, int layer, int count, int width); /* the experts and the router */

/* The calibrated scale of a layer's cached keys ('k') or values ('v'), or `usual` if it has none. */
float open_cache_scale(Builder *builder, int layer, char part, float usual);

/* Grouped-query attention without its weights: sizes, score scale and a RoPE over `rotary_share` of a head.
 * A `usual_head_dim` of 0 divides the hidden size among the heads. `interleaved` is as in Rope. */
Gqa read_gqa(Builder *builder, int usual_head_dim, double rotary_share, bool interleaved);

typedef struct {
    bool qkv_bias, o_bias, qk_norm;
    bool gated; /* q_proj holds, for each head, its queries and then its gates */
} GqaParts;

Gqa open_gqa(Builder *builder, int layer, Gqa shape, GqaParts parts);

void add_embedding(Builder *builder);
void add_op(Builder *builder, Op op);
/* These two put the layer's input_layernorm or post_attention_layernorm in front of `op`. */
void add_attention(Builder *builder, int layer, Op op);
void add_feed_forward(Builder *builder, int layer, Op op);
void add_dense_mlp(Builder *builder, int layer, bool bias);

/* The last norm and the head. Tied, it is the embedding, unless the checkpoint has one that differs. */
void add_head(Builder *builder, bool usually_tied, float logit_scale);
