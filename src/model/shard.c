#include "model/shard.h"

#include "base/buffer.h"
#include "checkpoint/slices.h"

enum { COLUMN_UNIT = 8 }; /* of every matrix */
enum { MOST_TABLES = 3 }; /* the embedding and the heads, which may be each other */

typedef struct {
    Shard shard;
    Arena *arena;
    Picks tokens;
    const Matrix *wholes[MOST_TABLES], *parts[MOST_TABLES];
    int table_count;
} Cutter;

static bool fits_heads(int heads, int values_each, int ranks, Error *why) {
    if (heads % ranks) return error_set(why, "does not divide the %d attention heads", heads);
    return heads / ranks * values_each % COLUMN_UNIT == 0 ||
           error_set(why, "leaves a rank %d attention outputs, which is no multiple of %d",
                     heads / ranks * values_each, COLUMN_UNIT);
}

/* Experts must keep equal widths, whatever their formats. */
static int width_unit(const Mlp *mlps, int count) {
    int unit = COLUMN_UNIT;
    for (int i = 0; i < count; i++) unit = MAX(unit, slice_unit(mlps[i].down.matrix));
    return unit;
}

static bool fits_mlps(const Mlp *mlps, int count, int ranks, Error *why) {
    int width = mlps->down.matrix->cols;
    return width > (ranks - 1) * width_unit(mlps, count) ||
           error_set(why, "is too many for an MLP of width %d", width);
}

static bool fits_op(const Op *op, int ranks, bool whole_experts, Error *why) {
    switch (op->kind) {
    case OP_EMBED:
        return CEIL_DIV(op->embed->rows, TOKEN_UNIT) >= ranks ||
               error_set(why, "is too many for a vocabulary of %d tokens", op->embed->rows);
    case OP_GQA:
        return fits_heads(op->gqa.heads, op->gqa.head_dim, ranks, why) &&
               (op->gqa.kv_heads % ranks == 0 || ranks % op->gqa.kv_heads == 0 ||
                error_set(why, "is neither a divisor nor a multiple of the %d key-value heads",
                          op->gqa.kv_heads));
    case OP_MLA: return fits_heads(op->mla.heads, op->mla.value_dim, ranks, why);
    case OP_DELTA:
        return op->delta.key_heads % ranks == 0 ||
               error_set(why, "does not divide the %d key heads of the recurrent layers",
                         op->delta.key_heads);
    case OP_MLP: return fits_mlps(&op->mlp, 1, ranks, why);
    case OP_MOE:
        if (op->moe.shared && !fits_mlps(op->moe.shared, 1, ranks, why)) return false;
        if (!whole_experts) return fits_mlps(op->moe.experts, op->moe.expert_count, ranks, why);
        return op->moe.expert_count >= ranks ||
               error_set(why, "is more than the %d experts", op->moe.expert_count);
    default: return true;
    }
}

static bool fits(const Op *ops, int count, int ranks, bool whole_experts, Error *why) {
    for (int i = 0; i < count; i++)
        if (!fits_op(&ops[i], ranks, whole_experts, why)) return false;
    return true;
}

static bool check_size(const Op *ops, int count, Shard shard, Error *error) {
    Error why, unused;
    if (fits(ops, count, shard.ranks, shard.whole_experts, &why)) return true;
    Buffer sizes = {0};
    for (int ranks = 2; ranks <= MAX_RANKS; ranks++)
        if (fits(ops, count, ranks, shard.whole_experts, &unused)) buffer_printf(&sizes, ", %d", ranks);
    error_format(error, "--tensor-parallel-size %d %s; the sizes that work for this model are 1%s",
                 shard.ranks, why.message, buffer_text(&sizes));
    buffer_free(&sizes);
    return false;
}

static bool check_split(const Op *ops, int count, Error *error) {
    for (const Op *op = ops; op < ops + count; op++)
        if (op->kind == OP_GQA || op->kind == OP_DELTA || (op->kind == OP_MLA && op->mla.indexer))
            return error_set(
                error,
                "--decode-context-parallel-size is for dense latent attention, but this model has %s "
                "layers; leave it out, and for a larger cache use --kv-cache-dtype fp8",
                op->kind == OP_GQA   ? "grouped-query"
                : op->kind == OP_MLA ? "sparse"
                                     : "recurrent");
    return true;
}

/* A rank's run of `total` things, cut at multiples of `unit`. No rank gets more than rank 0. */
static Picks share_of(Shard shard, int total, int unit) {
    int units = CEIL_DIV(total, unit), each = units / shard.ranks, extra = units % shard.ranks;
    int first = (shard.rank * each + MIN(shard.rank, extra)) * unit;
    return (Picks){.first = first, .count = MIN((each + (shard.rank < extra)) * unit, total - first)};
}

int shard_first_token(const Program *program, int rank) {
    if (rank == program->ranks) return program->vocab;
    return share_of((Shard){.rank = rank, .ranks = program->ranks}, program->vocab, TOKEN_UNIT).first;
}

static Picks scaled(Picks heads, int values_each) {
    return (Picks){.first = heads.first * values_each, .count = heads.count * values_each};
}

Linear shard_rows(Linear whole, Picks rows, Arena *arena) {
    float *bias = whole.bias ? ARENA_NEW(arena, float, rows.count) : NULL;
    for (int i = 0; bias && i < rows.count; i++) bias[i] = whole.bias[pick(rows, i)];
    return (Linear){arena_keep(arena, slice_rows(whole.matrix, rows)), bias};
}

static Linear cut_rows(const Cutter *cutter, Linear whole, Picks rows) {
    return shard_rows(whole, rows, cutter->arena);
}

/* The ranks' results are summed, so only one adds the bias. */
static Linear cut_inputs(const Cutter *cutter, Linear whole, Picks inputs) {
    return (Linear){arena_keep(cutter->arena, slice_inputs(whole.matrix, inputs)),
                    cutter->shard.rank == 0 ? whole.bias : NULL};
}

static void cut_gqa(const Cutter *cutter, Gqa *gqa) {
    Picks heads = share_of(cutter->shard, gqa->heads, 1);
    Picks kv_heads = {.first = heads.first / (gqa->heads / gqa->kv_heads),
                      .count = MAX(gqa->kv_heads / cutter->shard.ranks, 1)};
    gqa->q = cut_rows(cutter, gqa->q, scaled(heads, gqa->head_dim));
    if (gqa->gate.matrix) gqa->gate = cut_rows(cutter, gqa->gate, scaled(heads, gqa->head_dim));
    gqa->k = cut_rows(cutter, gqa->k, scaled(kv_heads, gqa->head_dim));
    gqa->v = cut_rows(cutter, gqa->v, scaled(kv_heads, gqa->head_dim));
    gqa->o = cut_inputs(cutter, gqa->o, scaled(heads, gqa->head_dim));
    gqa->heads = heads.count;
    gqa->kv_heads = kv_heads.count;
}

void shard_latent_heads(Mla *mla, Shard shard, Arena *arena) {
    Picks heads = share_of(shard, mla->heads, 1);
    mla->q_b = cut_rows(&(Cutter){.arena = arena}, mla->q_b, scaled(heads, mla->nope_dim + mla->rope.dims));
    mla->kv_b = arena_keep(arena, slice_rows(mla->kv_b, scaled(heads, mla->nope_dim + mla->value_dim)));
    mla->heads = heads.count;
}

/* With a split cache, computing every head's query costs less than gathering them. */
static void cut_mla(const Cutter *cutter, Mla *mla) {
    mla->o = cut_inputs(cutter, mla->o, scaled(share_of(cutter->shard, mla->heads, 1), mla->value_dim));
    if (!cutter->shard.splits_cache) shard_latent_heads(mla, cutter->shard, cutter->arena);
}

/* The rank's part of q, of k and of v. */
static Picks delta_channels_of(const Cutter *cutter, const Delta *whole, Picks keys, Picks values) {
    int keys_width = whole->key_heads * whole->key_dim, count = 0;
    int32_t *list = ARENA_NEW(cutter->arena, int32_t, 2 * keys.count + values.count);
    for (int i = 0; i < keys.count; i++) list[count++] = keys.first + i;
    for (int i = 0; i < keys.count; i++) list[count++] = keys_width + keys.first + i;
    for (int i = 0; i < values.count; i++) list[count++] = 2 * keys_width + values.first + i;
    return (Picks){.count = count, .list = list};
}

static void cut_delta(const Cutter *cutter, Delta *delta) {
    Arena *arena = cutter->arena;
    Picks key_heads = share_of(cutter->shard, delta->key_heads, 1),
          heads = share_of(cutter->shard, delta->value_heads, 1);
    Picks values = scaled(heads, delta->value_dim);
    Picks keys = scaled(key_heads, delta->key_dim), decays = scaled(heads, delta_decays_per_head(delta));
    Picks channels = delta_channels_of(cutter, delta, keys, values);
    float *conv = ARENA_NEW(arena, float, (size_t)delta->taps *channels.count);
    for (int tap = 0; tap < delta->taps; tap++)
        for (int i = 0; i < channels.count; i++)
            conv[tap * channels.count + i] = delta->conv[tap * delta_channels(delta) + pick(channels, i)];
    delta->conv = conv;
    if (delta->qkv) {
        delta->qkv = arena_keep(arena, slice_rows(delta->qkv, channels));
    } else {
        delta->q = arena_keep(arena, slice_rows(delta->q, keys));
        delta->k = arena_keep(arena, slice_rows(delta->k, keys));
        delta->v = arena_keep(arena, slice_rows(delta->v, values));
    }
    delta->gate = arena_keep(arena, slice_rows(delta->gate, values));
    delta->decay = arena_keep(arena, slice_rows(delta->decay, decays));
    delta->beta = arena_keep(arena, slice_rows(delta->beta, heads));
    delta->o = arena_keep(arena, slice_inputs(delta->o, values));
    delta->decay_rate += heads.first;
    delta->decay_bias += decays.first;
    delta->key_heads = key_heads.count;
    delta->value_heads = heads.count;
}

static const Mlp *cut_mlps(const Cutter *cutter, const Mlp *wholes, int count) {
    Mlp *parts = ARENA_NEW(cutter->arena, Mlp, count);
    Picks inner = share_of(cutter->shard, wholes->down.matrix->cols, width_unit(wholes, count));
    for (int i = 0; i < count; i++) {
        /* The inner values may be dealt in any way. Following the down matrix's order keeps its groups
         * together. */
        inner.list = wholes[i].down.matrix->order;
        parts[i] = (Mlp){cut_rows(cutter, wholes[i].gate, inner), cut_rows(cutter, wholes[i].up, inner),
                         cut_inputs(cutter, wholes[i].down, inner), wholes[i].limit};
    }
    return parts;
}

static void cut_moe(const Cutter *cutter, Moe *moe) {
    if (moe->shared) moe->shared = cut_mlps(cutter, moe->shared, 1);
    if (!cutter->shard.whole_experts) {
        moe->experts = cut_mlps(cutter, moe->experts, moe->expert_count);
        return;
    }
    Picks held = share_of(cutter->shard, moe->expert_count, 1);
    moe->experts += held.first;
    moe->experts_before = held.first;
    moe->experts_after = moe->expert_count - held.first - held.count;
}

/* What was one matrix stays one. */
static const Matrix *cut_table(Cutter *cutter, const Matrix *whole) {
    for (int i = 0; i < cutter->table_count; i++)
        if (cutter->wholes[i] == whole) return cutter->parts[i];
    CHECK(cutter->table_count < MOST_TABLES);
    cutter->wholes[cutter->table_count] = whole;
    return cutter->parts[cutter->table_count++] =
               arena_keep(cutter->arena, slice_rows(whole, cutter->tokens));
}

bool shard_program(Program *program, Op *ops, Shard shard, Arena *arena, Error *error) {
    program->rank = shard.rank;
    program->ranks = MAX(shard.ranks, 1);
    if (shard.ranks <= 1) return true;
    int count = program->op_count + program->draft_op_count;
    if (!check_size(ops, count, shard, error) || (shard.splits_cache && !check_split(ops, count, error)))
        return false;
    if (shard.splits_cache) program->cache_share = (CacheShare){__builtin_ctz(shard.ranks), shard.rank};

    Cutter cutter = {.shard = shard, .arena = arena, .tokens = share_of(shard, program->vocab, TOKEN_UNIT)};
    program->first_token = cutter.tokens.first;
    for (Op *op = ops; op < ops + count; op++) {
        switch (op->kind) {
        case OP_EMBED: op->embed = cut_table(&cutter, op->embed); break;
        case OP_GQA: cut_gqa(&cutter, &op->gqa); break;
        case OP_MLA: cut_mla(&cutter, &op->mla); break;
        case OP_DELTA: cut_delta(&cutter, &op->delta); break;
        case OP_MLP: op->mlp = *cut_mlps(&cutter, &op->mlp, 1); break;
        case OP_MOE: cut_moe(&cutter, &op->moe); break;
        case OP_HEAD: op->head.matrix = cut_table(&cutter, op->head.matrix); break;
        case OP_EH_PROJ: break;
        }
        op->reduces = op->kind != OP_HEAD && op[1].norm.kind != NORM_NONE;
    }
    return true;
}
