#include "model/one_layer.h"

#include "checkpoint/slices.h"
#include "model/cache_groups.h"
#include "model/shard.h"

enum { NARROW_MLP = 2048 };

static const Matrix *some_rows(const Matrix *matrix, Picks rows, Arena *arena) {
    return arena_keep(arena, slice_rows(matrix, rows));
}

static void narrow_mlp(Mlp *mlp, Arena *arena) {
    if (mlp->gate.matrix->rows <= NARROW_MLP) return;
    Picks kept = {.count = NARROW_MLP, .list = mlp->down.matrix->order}; /* whole groups of the down matrix */
    mlp->gate = shard_rows(mlp->gate, kept, arena);
    mlp->up = shard_rows(mlp->up, kept, arena);
    mlp->down.matrix = arena_keep(arena, slice_inputs(mlp->down.matrix, kept));
}

static void keep_held_experts(Moe *moe, Arena *arena) {
    int held = moe_local_experts(moe);
    if (held == moe->expert_count) return;
    moe->router = some_rows(moe->router, (Picks){.first = moe->experts_before, .count = held}, arena);
    if (moe->choice_bias) moe->choice_bias += moe->experts_before;
    moe->expert_count = held;
    moe->top_k = MIN(moe->top_k, held);
    moe->experts_before = moe->experts_after = 0;
}

/* Scores are at most 1, so this bias decides. */
static void fix_choice(Moe *moe, Arena *arena) {
    float *bias = ARENA_NEW(arena, float, moe->expert_count);
    for (int i = 1; i <= moe->top_k; i++) bias[i * moe->expert_count / moe->top_k - 1] = 2;
    moe->choice_bias = bias;
}

/* All blocks tie, so the first ones are chosen. */
static const Indexer *fix_blocks(const Indexer *whole, int window, Arena *arena) {
    Indexer *indexer = ARENA_NEW(arena, Indexer, 1);
    *indexer = *whole;
    indexer->top_blocks = MIN(whole->top_blocks, CEIL_DIV(window, whole->block_tokens));
    indexer->score_scale = 0;
    return indexer;
}

Program program_one_layer(const Program *whole, OneLayerOptions options, Arena *arena) {
    const Op *layer = program_layer(whole, options.layer);
    Op *ops = ARENA_NEW(arena, Op, ONE_LAYER_OPS);
    ops[0] = whole->ops[0];
    ops[1] = layer[0];
    ops[2] = layer[1];
    ops[3] = whole->ops[whole->op_count - 1];
    for (int i = 0; i < ONE_LAYER_OPS; i++) ops[i].reduces = false;

    Picks tokens = {.count = MIN(ONE_LAYER_VOCAB, ops[0].embed->rows)};
    ops[0].embed = some_rows(ops[0].embed, tokens, arena);
    ops[3].head.matrix = some_rows(ops[3].head.matrix, tokens, arena);
    if (whole->cache_share.shift)
        shard_latent_heads(&ops[1].mla, (Shard){.rank = whole->rank, .ranks = whole->ranks}, arena);
    if (ops[2].kind == OP_MOE) keep_held_experts(&ops[2].moe, arena);
    if (options.for_comparison && ops[2].kind == OP_MOE) fix_choice(&ops[2].moe, arena);
    if (options.for_comparison && ops[2].kind == OP_MLP) narrow_mlp(&ops[2].mlp, arena);
    if (options.for_comparison && ops[1].kind == OP_MLA && ops[1].mla.indexer)
        ops[1].mla.indexer = fix_blocks(ops[1].mla.indexer, options.window, arena);

    Program program = {
        .hidden = whole->hidden, .vocab = tokens.count, .ranks = 1, .ops = ops, .op_count = ONE_LAYER_OPS};
    int window = MIN(program_window(whole, layer), options.window);
    deal_cache_groups(&program, ops, &window);
    return program;
}
