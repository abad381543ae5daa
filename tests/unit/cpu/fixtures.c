#include "cpu/fixtures.h"

#include "checkpoint/dummy.h"

const Kernels *kernels_at(int index) {
    static const char *const NAMES[] = {"plain", "avx2", "avx512", "neon", "i8mm"};
    Error error;
    for (size_t i = 0; i < COUNT_OF(NAMES); i++) {
        const Kernels *kernels = kernels_choose(NAMES[i], &error);
        if (kernels && index-- == 0) return kernels;
    }
    return NULL;
}

static void *own(Toy *toy, void *memory) {
    CHECK(toy->owned_count < (int)COUNT_OF(toy->owned));
    return toy->owned[toy->owned_count++] = memory;
}

static const Matrix *matrix(Toy *toy, int rows, int cols) {
    static const MatrixFormat FORMATS[] = {
        {CODE_BF16, SCALE_BF16, 0, false},  {CODE_F16, SCALE_F16, 0, false},
        {CODE_INT4, SCALE_BF16, 32, false}, {CODE_INT8, SCALE_F32, 0, true},
        {CODE_INT4, SCALE_F16, 64, true},   {CODE_FP8, SCALE_F32, 32, false},
        {CODE_FP4, SCALE_BF16, 16, false}};
    int index = toy->matrix_count++;
    return own(
        toy, dummy_matrix(&(DummyOptions){.rows = rows,
                                          .cols = cols,
                                          .format = FORMATS[index % (toy->quantized ? COUNT_OF(FORMATS) : 2)],
                                          .shuffled = toy->quantized && index % 3 == 0,
                                          .seed = index}));
}

static const float *vector(Toy *toy, int count, float mean, float deviation) {
    float *values = own(toy, xcalloc(count, sizeof(float)));
    dummy_vector("toy", toy->owned_count, mean, deviation, count, values);
    return values;
}

static Linear linear(Toy *toy, int rows, int cols, bool biased) {
    const Matrix *weights = matrix(toy, rows, cols);
    return (Linear){weights, biased ? vector(toy, rows, 0, 0.3F) : NULL};
}

static Norm norm(Toy *toy, NormKind kind, int count) {
    return (Norm){kind, vector(toy, count, 1, 0.2F), 1e-2F};
}

static Rope rope(Toy *toy, int dims, bool interleaved, float scale) {
    return (Rope){dims, interleaved, scale, vector(toy, dims / 2, 0.3F, 0.15F)};
}

static Mlp mlp(Toy *toy, int inner, bool biased) {
    Mlp made = {.gate = linear(toy, inner, TOY_HIDDEN, biased)};
    made.up = linear(toy, inner, TOY_HIDDEN, biased);
    made.down = linear(toy, TOY_HIDDEN, inner, biased);
    return made;
}

static Op *add(Toy *toy, OpKind kind, NormKind norm_kind) {
    Op *op = &toy->ops[toy->program.op_count++];
    op->kind = kind;
    if (norm_kind != NORM_NONE) op->norm = norm(toy, norm_kind, TOY_HIDDEN);
    return op;
}

static Gqa *add_gqa(Toy *toy, NormKind norm_kind, int heads, int kv_heads, int head_dim, bool biased) {
    Gqa *gqa = &add(toy, OP_GQA, norm_kind)->gqa;
    *gqa = (Gqa){.heads = heads,
                 .kv_heads = kv_heads,
                 .head_dim = head_dim,
                 .score_scale = 0.3F,
                 .k_scale = 1,
                 .v_scale = 1};
    gqa->q = linear(toy, heads * head_dim, TOY_HIDDEN, biased);
    gqa->k = linear(toy, kv_heads * head_dim, TOY_HIDDEN, biased);
    gqa->v = linear(toy, kv_heads * head_dim, TOY_HIDDEN, biased);
    gqa->o = linear(toy, TOY_HIDDEN, heads * head_dim, biased);
    return gqa;
}

/* More heads than one tile of attention holds. */
static void add_mla(Toy *toy, CacheSlice cache) {
    enum { HEADS = 51, RANK = 24, LATENT = 40, NOPE = 5, ROTARY = 6, VALUE = 8 };
    Mla *mla = &add(toy, OP_MLA, NORM_RMS)->mla;
    *mla = (Mla){.heads = HEADS,
                 .kv_scale = 1,
                 .latent_dim = LATENT,
                 .nope_dim = NOPE,
                 .value_dim = VALUE,
                 .score_scale = 0.4F,
                 .cache = cache};
    mla->q_a = linear(toy, RANK, TOY_HIDDEN, true);
    mla->q_b = linear(toy, HEADS * (NOPE + ROTARY), RANK, true);
    mla->kv_a = linear(toy, LATENT + ROTARY, TOY_HIDDEN, true);
    mla->kv_b = matrix(toy, HEADS * (NOPE + VALUE), LATENT);
    mla->o = linear(toy, TOY_HIDDEN, HEADS * VALUE, true);
    mla->q_norm = norm(toy, NORM_RMS, RANK);
    mla->kv_norm = norm(toy, NORM_RMS, LATENT);
    mla->rope = rope(toy, ROTARY, true, 1);
}

static Moe *add_moe(Toy *toy, RouteKind route, int count, int top_k) {
    Moe *moe = &add(toy, OP_MOE, NORM_RMS)->moe;
    Mlp *experts = own(toy, xcalloc(count, sizeof(Mlp)));
    for (int e = 0; e < count; e++) experts[e] = mlp(toy, 24, false);
    *moe = (Moe){.router = matrix(toy, count, TOY_HIDDEN),
                 .route = route,
                 .scale = 1,
                 .expert_count = count,
                 .top_k = top_k,
                 .experts = experts};
    return moe;
}

Toy *toy_open(bool quantized) {
    Toy *toy = xcalloc(1, sizeof *toy);
    toy->quantized = quantized;
    toy->matrix_count = 18; /* the embedding gets zero points and a column order */
    toy->program = (Program){.hidden = TOY_HIDDEN,
                             .vocab = TOY_VOCAB,
                             .ops = toy->ops,
                             .cache_groups = 2,
                             .cache_layers = 2,
                             .cache_width = 176,
                             .windows = {0, TOY_WINDOW}};
    const Matrix *embedding = matrix(toy, TOY_VOCAB, TOY_HIDDEN);
    add(toy, OP_EMBED, NORM_NONE)->embed = embedding;

    Gqa *full = add_gqa(toy, NORM_RMS, 10, 2, 44, true);
    full->q_norm = norm(toy, NORM_RMS, 44);
    full->k_norm = norm(toy, NORM_LAYER, 44);
    full->rope = rope(toy, 20, false, 1.1F);
    add(toy, OP_MLP, NORM_RMS)->mlp = mlp(toy, 104, true);

    Gqa *windowed = add_gqa(toy, NORM_LAYER, 3, 3, 16, false);
    windowed->rope = rope(toy, 16, true, 1);
    windowed->cache = (CacheSlice){1, 1};
    add(toy, OP_MLP, NORM_NONE)->mlp = mlp(toy, 40, false);

    add_mla(toy, (CacheSlice){0, 1});
    Moe *biased = add_moe(toy, ROUTE_SIGMOID, 7, 3);
    Mlp shared = mlp(toy, 88, false);
    biased->shared = own(toy, xmemdup(&shared, sizeof shared));
    biased->choice_bias = vector(toy, 7, 0, 0.2F);
    biased->normalize = true;
    biased->scale = 1.8F;
    add_moe(toy, ROUTE_SOFTMAX, 9, 2);

    add(toy, OP_HEAD, NORM_LAYER)->head =
        (Head){quantized ? embedding : matrix(toy, TOY_VOCAB, TOY_HIDDEN), 1.5F};
    return toy;
}

void toy_close(Toy *toy) {
    for (int i = 0; i < toy->owned_count; i++) free(toy->owned[i]);
    free(toy);
}
