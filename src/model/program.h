/* A model as data: an immutable list of coarse operations on one residual stream x [hidden].
 * A family builds it once; the CPU back end interprets it and the CUDA back end lowers it to kernels.
 * Everything it points to lives as long as the Model that made it. Two uses of one Matrix pointer, as in a
 * tied head, are the same weights.
 *
 * With several ranks, each has a program of its own share: some of the heads, of each MLP's width or of the
 * experts, and of the vocabulary. Counts and shapes are the share's, but for `vocab` and `expert_count`. What
 * an operation adds to x is then one term of a sum over the ranks, which is due after each that `reduces`.
 * The sum must have the same bits on every rank, or their routers would choose differently. Only the `o` of
 * an attention or a delta rule can be a padded matrix. */
#pragma once

#include "checkpoint/matrix.h"
#include "model/cache_share.h"

enum { MAX_CACHE_GROUPS = 8, MAX_EXPERTS = 512, MAX_TOP_K = 16, MAX_HEAD_DIM = 256 };
enum { MAX_RANKS = 64 };
enum { TOKEN_UNIT = 32 }; /* a rank's tokens start at a multiple of it, which is a word of a mask */

typedef struct {
    const Matrix *matrix;
    const float *bias; /* [matrix->rows], or NULL */
} Linear;

typedef enum {
    NORM_NONE,  /* on an operation: reuse the previous one's normed input (a parallel block) */
    NORM_RMS,   /* weight * x / sqrt(mean(x^2) + eps) */
    NORM_LAYER, /* the same on x - mean(x) */
} NormKind;

typedef struct {
    NormKind kind;
    const float *weight;
    float eps;
} Norm;

/* Pair j turns by position * frequencies[j], computed in FP32; cos and sin are multiplied by `scale`. */
typedef struct {
    int dims;         /* rotated values in a head; 0 for none */
    bool interleaved; /* pair j is (2j, 2j + 1), else (j, j + dims / 2) */
    float scale;
    const float *frequencies; /* [dims / 2] */
} Rope;

/* A layer's place in the paged cache: which page table it follows, and its slice of each page. */
typedef struct {
    int group, layer; /* layer < Program.cache_layers */
} CacheSlice;

/* A cache scale is positive, and 1 unless the checkpoint has a calibrated one. An FP8 cache holds each value
 * divided by its scale; a wider cache ignores it. */

/* q, k, v = projections; heads are normed, then their first rope.dims values rotated; x += o(attention). */
typedef struct {
    Linear q, k, v, o;
    Linear gate;         /* no matrix, or one shaped like q's, whose sigmoid multiplies the attention */
    Norm q_norm, k_norm; /* over head_dim; NORM_NONE for none */
    int heads, kv_heads, head_dim;
    float score_scale;
    Rope rope;
    CacheSlice cache; /* a token keeps 2 * kv_heads * head_dim values */
    float k_scale, v_scale;
} Gqa;

enum { MAX_BLOCK_TOKENS = 16 }; /* which every page holds a multiple of */

/* Pooled sparse attention. Every `block_tokens` positions form a block, which has one pooled key once it is
 * complete. A query attends to the `top_blocks` complete blocks of the highest score, the lower one winning a
 * tie, and to the unfinished block. For token j of a block, and a softmax over j for each channel:
 *
 *     pooled = sum over j of softmax(gate n_j + gate_bias[j]) * (k_norm(k n_j) + k_bias)
 *     score = score_scale * sum over heads of (head_weights n) * relu(q latent_query . pooled)
 *
 * Every rank has all of it. An FP8 cache holds the pooled keys unscaled. */
typedef struct {
    const Matrix *q;            /* [heads * dim], of q_a's normed output */
    const Matrix *k, *gate;     /* [dim, hidden] */
    const Matrix *head_weights; /* [heads, hidden] */
    Norm k_norm;
    const float *k_bias, *gate_bias; /* [dim] and [block_tokens][dim] */
    int heads, dim;
    int block_tokens, top_blocks; /* the first divides both dim and MAX_BLOCK_TOKENS */
    float score_scale;
} Indexer;

/* How many positions the query at `position` attends to. */
static inline int indexer_visible(const Indexer *indexer, int position) {
    int count = position + 1, blocks = count / indexer->block_tokens;
    return blocks <= indexer->top_blocks ? count
                                         : count - (blocks - indexer->top_blocks) * indexer->block_tokens;
}

/* Latent attention. Per head, q_b gives `nope_dim` values and then rope.dims. kv_a gives the latent and then
 * the rotary key that all heads share. Per head, kv_b holds `nope_dim` key rows and then `value_dim` value
 * rows. */
typedef struct {
    Linear q_a, q_b, kv_a, o;
    const Matrix *kv_b;
    Norm q_norm, kv_norm; /* over q_a's output, and over the latent */
    int heads, latent_dim, nope_dim, value_dim;
    float score_scale;
    Rope rope;
    CacheSlice cache;       /* a token keeps mla_cache_width values */
    float kv_scale;         /* of both the latent and the rotary key */
    const Indexer *indexer; /* or NULL, to attend to everything */
} Mla;

/* The latent, the rotary key, and a share of a pooled key. */
static inline int mla_cache_width(const Mla *mla) {
    return mla->latent_dim + mla->rope.dims +
           (mla->indexer ? mla->indexer->dim / mla->indexer->block_tokens : 0);
}

enum { DELTA_VALUE_UNIT = 16 }; /* value_dim is a multiple of it */
enum { MAX_TAPS = 16 };

/* The gated delta rule, which keeps a recurrent state instead of a cache. qkv gives all q, all k, and all v.
 * Each of those channels passes through its causal convolution and a SiLU. Then q and k are divided, by head,
 * by sqrt(sum of squares + 1e-6), and q by sqrt(key_dim) too. Value head h has the q and k of key head
 * h / (value_heads / key_heads), and a state S [key_dim][value_dim] in FP32 that starts at zero:
 *
 *     S *= exp(-decay_rate * softplus(decay n + decay_bias))
 *     S += k (sigmoid(beta n) * (v - S^T k))^T
 *     x += o(o_norm(S^T q) * silu(gate n)) */
typedef struct {
    const Matrix *qkv, *gate, *o;
    const Matrix *decay, *beta;           /* [value_heads, hidden] */
    const float *conv;                    /* [taps][delta_channels]; the last tap is for the present token */
    const float *decay_rate, *decay_bias; /* [value_heads] */
    Norm o_norm;                          /* over value_dim */
    int key_heads, value_heads, key_dim, value_dim, taps;
    size_t state_at; /* where its delta_state_values lie among Program.state_values */

    /* Variants of the rule. Each is off if it is zero. */
    const Matrix *q, *k, *v;              /* instead of qkv, which is then NULL */
    const Matrix *decay_down, *gate_down; /* decay and gate read their results instead of n */
    bool channel_decays;                  /* decay and decay_bias have an entry for each row of every S */
    float decay_bound; /* negative: S *= exp(decay_bound * sigmoid(decay_rate * (decay n + decay_bias))) */
    bool sigmoid_gate; /* instead of the last SiLU */
} Delta;

static inline int delta_decays_per_head(const Delta *delta) {
    return delta->channel_decays ? delta->key_dim : 1;
}

static inline int delta_channels(const Delta *delta) {
    return 2 * delta->key_heads * delta->key_dim + delta->value_heads * delta->value_dim;
}

/* The convolution's last inputs, and every S. */
static inline size_t delta_state_values(const Delta *delta) {
    return (size_t)(delta->taps - 1) * (size_t)delta_channels(delta) +
           (size_t)delta->value_heads * (size_t)(delta->key_dim * delta->value_dim);
}

/* x += down(silu(gate n) * up n) */
typedef struct {
    Linear gate, up, down;
    float limit; /* unless it is 0, gate n is at most this, and so is the magnitude of up n */
} Mlp;

typedef enum { ROUTE_SIGMOID, ROUTE_SOFTMAX } RouteKind;

/* s = sigmoid or softmax of the router's FP32 logits. The `top_k` largest s + choice_bias run, the lower
 * index winning a tie, each weighted by scale * s, divided by the sum of the chosen s + 1e-20 if `normalize`.
 */
typedef struct {
    const Matrix *router;     /* [expert_count, hidden] */
    const float *choice_bias; /* [expert_count], or NULL */
    RouteKind route;
    bool normalize;
    float scale;
    int expert_count, top_k;
    int experts_before, experts_after; /* that only other ranks hold; choosing one adds nothing here */
    const Mlp *experts;                /* [moe_local_experts]; equal shapes, no biases, formats free */
    const Mlp *shared;                 /* added with weight 1, no biases; or NULL */
    const Matrix *shared_gate; /* NULL, or [1, hidden]: the sigmoid of its result is that weight instead */
} Moe;

static inline int moe_local_experts(const Moe *moe) {
    return moe->expert_count - moe->experts_before - moe->experts_after;
}

/* logits = scale * matrix n */
typedef struct {
    const Matrix *matrix; /* [this rank's tokens, hidden] */
    float scale;
} Head;

/* x = matrix concat(embed_norm(e), n), where e is a token's row of the program's embedding, and n the
 * operation's norm of a state. x is zero on the ranks that do not hold the token. */
typedef struct {
    const Matrix *matrix; /* [hidden, 2 * hidden], in any format */
    Norm embed_norm;
} EhProj;

enum { MAX_STREAMS = 8 };

/* Hyper-connections: the residual is `streams` vectors X_i, each the embedding at first, and x is their mean.
 * An operation f then reads its norm of sum_i pre_i X_i, and its result goes to all of them. With m = matrix
 * times all streams, as one vector of unit RMS, whose three parts have a scale each and then get the bias:
 *
 *     pre = sigmoid(m_pre) + eps        post = 2 sigmoid(m_post)        M = softmax of m_mix's rows + eps
 *     X_j = post_j f + sum_i M_ij X_i
 *
 * Before that, M is divided `rounds` times by its columns' sums + eps, and between those by its rows'. The
 * ranks sum f before it enters the streams. */
typedef struct {
    const Matrix *matrix;       /* [streams * (2 + streams), streams * hidden] */
    const float *scales, *bias; /* [3], and one for each row */
    int streams, rounds;
    float eps, norm_eps;
} StreamMixer;

typedef enum { OP_EMBED, OP_GQA, OP_MLA, OP_MLP, OP_MOE, OP_HEAD, OP_EH_PROJ, OP_DELTA } OpKind;

typedef struct {
    OpKind kind;
    Norm norm; /* n = norm(x) is the operation's input; unused by OP_EMBED */
    union {
        const Matrix *embed; /* x = the token's row, or zeros if another rank holds it; shaped like a head */
        Gqa gqa;
        Mla mla;
        Delta delta;
        Mlp mlp;
        Moe moe;
        Head head;
        EhProj eh_proj;
    };
    bool reduces; /* never with one rank, on a head, or before the second half of a parallel block */
    const StreamMixer *mixer; /* in every layer of Program.ops, or in none; never in a draft operation */
} Op;

typedef struct {
    int hidden, vocab;
    int rank, ranks;
    int first_token; /* of the embedding's and the heads' rows; no rank has more of them than rank 0 */
    const Op *ops;   /* OP_EMBED first, OP_HEAD last */
    int op_count;

    /* The multi-token-prediction layer, or none: OP_EH_PROJ, attention, OP_MOE or OP_MLP, OP_HEAD. At
     * position p it takes token p + 1 and a state, and gives logits for token p + 2. The state is a head's
     * input, after its norm: the main head's for a row that the main model ran, and for a further draft this
     * layer's own at the position before. The head's matrix is the main head's pointer, or a rounded view of
     * it. The attention has its own slice of the ordinary pages. The number of experts may differ from the
     * other layers', as when those were pruned. */
    const Op *draft_ops;
    int draft_op_count;

    /* Attention layers are dealt into groups of at most `cache_layers` that share a window, so that one pool
     * of equal pages serves them all. A window of w shows positions p - w + 1 to p; 0 shows everything. */
    int cache_groups, cache_layers;
    int cache_width; /* values that one layer keeps for one token */
    int cache_heads; /* the KV heads that they belong to; 1 for latents */
    int windows[MAX_CACHE_GROUPS];
    int group_layers[MAX_CACHE_GROUPS]; /* which take a page's first slices */

    /* If the cache is split, every attention is an Mla without an indexer, and has all of the model's heads.
     * The ranks merge their results by log-sum-exp, and each gives `o` its own run of the heads. */
    CacheShare cache_share;

    size_t state_values; /* the recurrent state of one sequence, in FP32 values; the draft operations have
                            none */
} Program;

/* Of its hyper-connections; 0 if it has none. */
static inline int program_streams(const Program *program) {
    return program->ops[1].mixer ? program->ops[1].mixer->streams : 0;
}

/* The token's row in this rank's embedding and heads, or -1. */
static inline int program_token_row(const Program *program, int token) {
    int row = token - program->first_token;
    return row >= 0 && row < program->ops[0].embed->rows ? row : -1;
}

/* Layers are an attention or a delta rule, and the operation after it. The MTP layer, if there is one, counts
 * as the last. */
static inline int program_main_layers(const Program *program) { return (program->op_count - 2) / 2; }

static inline int program_layers(const Program *program) {
    return program_main_layers(program) + (program->draft_op_count > 0);
}

static inline const Op *program_layer(const Program *program, int layer) {
    return layer < program_main_layers(program) ? &program->ops[1 + 2 * layer] : &program->draft_ops[1];
}

static inline int program_window(const Program *program, const Op *attention) {
    if (attention->kind == OP_DELTA) return 0;
    return program
        ->windows[attention->kind == OP_GQA ? attention->gqa.cache.group : attention->mla.cache.group];
}

/* Checkpoint bytes that decoding one token reads, cache aside: the yardstick for bandwidth. */
size_t program_bytes_per_token(const Program *program);

/* Of some operations' matrices. Every row uses the dense ones, and a few of the routed experts. */
typedef struct {
    size_t dense_bytes, dense_weights;
    size_t routed_bytes, routed_weights;
} WeightSizes;

WeightSizes program_weight_sizes(const Op *ops, int count);
