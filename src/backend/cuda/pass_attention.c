#include "backend/cuda/pass.h"
#include "backend/cuda/tiling.h"

static CacheView view_cache(const Forward *forward, CacheSlice slice) {
    const Program *program = forward->network->program;
    size_t layer_values = (size_t)PAGE_TOKENS * program->cache_width;
    return (CacheView){forward->cache + slice.layer * layer_values * forward->cache_value_bytes,
                       program->cache_layers * layer_values,
                       program->cache_width / forward->network->attention.kv_heads, slice.group,
                       forward->cache_value_bytes};
}

static Rotation rotation_of(const Forward *forward, const Rope *rope, int index) {
    return (Rotation){forward->facts.turns[index], rope->dims, rope->interleaved};
}

static Attention attention_over(const Forward *forward, CacheView cache, float score_scale) {
    return (Attention){.shape = forward->network->attention,
                       .score_scale = score_scale,
                       .window = forward->network->program->windows[cache.group],
                       .cache = cache,
                       .slots = forward->slots,
                       .parts = forward->attention_parts};
}

static void attend_long_chunks(const Pass *pass, const Attention *attention, const Weights *expander) {
    const Entry *entries = pass->rows->entries;
    for (int i = 0, row = 0; i < pass->rows->entry_count; row += entries[i++].rows)
        if (entries[i].rows > attention->shape.most_tiled_rows)
            attend_long_chunk(pass->multiplier, &pass->forward->stretch, attention, expander, &entries[i],
                              row);
}

static void attend_tiles(const Pass *pass, Attention attention) {
    attention.context = pass->rows->context;
    for (attention.kind = 0; attention.kind < TILE_KINDS; attention.kind++) {
        TileList list = pass->rows->lists[attention.kind];
        attention.tiles = list.tiles, attention.tile_count = list.count, attention.read_once = !list.overlap;
        if (list.count) launch_attention(pass->gpu, &attention);
    }
}

void run_gqa(const Pass *pass, const Gqa *gqa, const GqaLayer *layer, Matmul input) {
    const Forward *forward = pass->forward;
    Bf16 *qkv = forward->work[0], *attended = forward->work[1];
    CacheView cache = view_cache(forward, gqa->cache);
    input.y = qkv;
    project(pass->multiplier, &layer->qkv, input);
    read_clock(pass, PART_QKV);
    launch_store_heads(pass->gpu, &(StoreHeads){qkv, pass->count, gqa->heads, gqa->kv_heads, gqa->head_dim,
                                                layer->q_norm, layer->k_norm,
                                                rotation_of(forward, &gqa->rope, layer->rope),
                                                forward->facts.places, cache});
    read_clock(pass, PART_STORE);
    Attention attention = attention_over(forward, cache, gqa->score_scale);
    attention.q = qkv, attention.q_stride = (gqa->heads + 2 * gqa->kv_heads) * gqa->head_dim;
    attention.out = attended;
    attend_tiles(pass, attention);
    attend_long_chunks(pass, &attention, NULL);
    read_clock(pass, PART_ATTEND);
    add_to_residual(pass, &layer->o, attended);
    read_clock(pass, PART_OUTPUT);
}

static void absorb_and_store(const Pass *pass, const Weights *keys, const StoreLatent *store) {
    Matmul product = {.m = pass->rows->tiled_rows,
                      .x = store->q,
                      .x_head_step = store->nope_dim + store->rotation.dims,
                      .y = store->absorbed,
                      .y_head_step = store->cache.record_values};
    if (pass->count <= HELD_TOKENS && keys->k <= HELD_TEAM * HELD_COLS && uses_matvec(pass->gpu)) {
        product = product_with(pass->multiplier, keys, product);
        launch_absorb_and_store(pass->gpu, &product, store);
        return;
    }
    launch_store_latent(pass->gpu, store);
    if (product.m) multiply(pass->multiplier, keys, product);
}

void run_mla(const Pass *pass, const Mla *mla, const MlaLayer *layer, Matmul input) {
    const Forward *forward = pass->forward;
    float *down = (float *)forward->work[0];
    Bf16 *q = forward->work[1], *absorbed = forward->work[2];
    Bf16 *attended = forward->work[0], *values = forward->work[2];
    int m = pass->count, query_dim = layer->q_b.k;
    CacheView cache = view_cache(forward, mla->cache);
    Rotation rotation = rotation_of(forward, &mla->rope, layer->rope);

    int down_stride = query_dim + cache.record_values, q_stride = mla->heads * cache.record_values;
    input.y = down, input.output = OUT_F32;
    project(pass->multiplier, &layer->down, input);
    Matmul queries = {.m = m, .x = absorbed, .y = q};
    if (layer->q_norm.kind == NORM_RMS && !layer->q_b.orders &&
        can_fuse_norm(pass->gpu, m, layer->q_b.n, query_dim))
        queries.norm = (InputNorm){layer->q_norm.weight, layer->q_norm.eps, down, down_stride};
    else
        launch_norm(pass->gpu, &(NormRows){.x = down,
                                           .count = m,
                                           .hidden = query_dim,
                                           .stride = down_stride,
                                           .norm = layer->q_norm,
                                           .out = absorbed});
    multiply(pass->multiplier, &layer->q_b, queries);
    read_clock(pass, PART_QKV);
    absorb_and_store(pass, &layer->keys,
                     &(StoreLatent){down + query_dim, m, down_stride, mla->latent_dim, layer->kv_norm,
                                    rotation, forward->facts.places, cache, q, absorbed, mla->heads,
                                    mla->nope_dim, m > forward->network->attention.most_tiled_rows});
    read_clock(pass, PART_STORE);
    Attention attention = attention_over(forward, cache, mla->score_scale);
    attention.q = absorbed, attention.q_stride = q_stride, attention.out = attended;
    attend_tiles(pass, attention);
    if (pass->rows->tiled_rows)
        multiply(pass->multiplier, &layer->values,
                 (Matmul){.m = pass->rows->tiled_rows, .x = attended, .y = values});
    attention.q = q, attention.q_stride = layer->q_b.n, attention.out = values;
    attend_long_chunks(pass, &attention, &layer->expander);
    read_clock(pass, PART_ATTEND);
    add_to_residual(pass, &layer->o, values);
    read_clock(pass, PART_OUTPUT);
}
