#include "backend/cuda/plan/attention_tasks.h"
#include "backend/cuda/plan/gemv_tiling.h"
#include "backend/cuda/plan/operations.h"
#include "backend/cuda/plan/share_tasks.h"
#include "backend/cuda/plan/sparse_tasks.h"

/* An FP8 cache holds each value over its scale. Attention is linear in the values, and its scores in the
 * keys, so those scales go into the output's GEMM and the softmax. */
static float cache_scale(const Pass *pass, float scale) {
    return pass->plan->sizes.limits.cache_type == CACHE_FP8 ? scale : 1;
}

static AttentionOp attention_over(const Pass *pass, CacheSlice slice, float score_scale) {
    const Program *program = pass->program;
    const AttentionShape *shape = &pass->plan->model.attention.shape;
    const Plan *sizes = &pass->plan->sizes;
    int value_bytes = cache_value_bytes(&sizes->limits);
    uintptr_t layer =
        (uintptr_t)pass->plan->cache + slice.layer * (sizes->page_bytes / program->cache_layers);
    CacheView cache = {.records = (uint8_t *)layer,
                       .page_step = sizes->page_bytes / value_bytes,
                       .record_values =
                           shape->latent ? shape->key_dim : program->cache_width / shape->kv_heads,
                       .group = slice.group,
                       .value_bytes = value_bytes,
                       .first_part = shape->value_dim};
    if (sizes->limits.cache_type == CACHE_INT8) cache.scales_at = KV_PAGE_TOKENS * program->cache_width;
    return (AttentionOp){.kind = &pass->plan->model.attention,
                         .score_scale = score_scale,
                         .window = program->windows[slice.group],
                         .cache = cache,
                         .slots = pass->plan->slots};
}

/* Latent attention gains nothing on an H100, where its arithmetic takes nearly as long as its reading. */
KvPrefetch describe_kv_prefetch(const Pass *pass, const GpuLayer *layer) {
    static const double IDLE_SECONDS = 1.25e-6; /* more delays the experts, in whole models on an H100 */
    const Gpu *gpu = pass->planner->gpu;
    if (layer->op->kind != OP_GQA || !gpu->pdl) return (KvPrefetch){0};
    AttentionOp attention = attention_over(pass, layer->op->gqa.cache, 1);
    if (attention.window) return (KvPrefetch){0};
    int block_bytes = KV_PAGE_TOKENS * attention.cache.record_values * attention.cache.value_bytes;
    return (KvPrefetch){.blocks = (int)(IDLE_SECONDS * gpu->bandwidth) / (block_bytes * pass->count),
                        .kv_heads = layer->op->gqa.kv_heads,
                        .rows = pass->rows->rows,
                        .cache = attention.cache,
                        .slots = attention.slots};
}

static Rotation bind_rotation(Task *task, const Pass *pass, const Rope *rope, int index) {
    if (!rope->dims) return (Rotation){0};
    return (Rotation){.cos_sin =
                          task_reads_early(task, pass->cos_sin[index], (size_t)pass->count * rope->dims),
                      .dims = rope->dims,
                      .interleaved = rope->interleaved};
}

static const int32_t *bind_cache_indices(Task *task, const Pass *pass) {
    task->writes |= BUFFER_BIT(BUFFER_KV_CACHE);
    return task_reads_early(task, pass->cache_indices, (size_t)pass->count * MAX_CACHE_GROUPS);
}

static void attend_in_pages(const Pass *pass, const AttentionOp *attention) {
    const BatchRows *rows = pass->rows;
    for (TileKind kind = 0; kind < TILE_KINDS; kind++)
        if (rows->lists[kind].count)
            plan_paged_attention(pass->planner, attention, &rows->lists[kind], kind, rows->paged_rows,
                                 pass->batch->class.context);
}

static void attend_long_chunks(const Pass *pass, const AttentionOp *attention, const GpuMatrix *kv_b) {
    LongChunk chunk = {.segment_positions = SEGMENT_POSITIONS, .kv_b = kv_b};
    for (int i = 0; i < pass->rows->entry_count; i++) {
        chunk.entry = &pass->rows->entries[i];
        if (is_long_chunk(attention->kind, chunk.entry)) plan_long_chunk(pass->planner, attention, chunk);
        chunk.row += chunk.entry->rows;
    }
}

void plan_gqa(Pass *pass, const GpuLayer *layer) {
    enum { STORE_WARPS = 4 };
    Planner *planner = pass->planner;
    const Gqa *gqa = &layer->op->gqa;
    int all_heads = gqa->heads + 2 * gqa->kv_heads;
    AttentionOp attention =
        attention_over(pass, gqa->cache, gqa->score_scale * cache_scale(pass, gqa->k_scale));

    pass_enter(pass, PART_QKV);
    GemmInput input = pass_input(pass, layer, true);
    attention.q_stride = (all_heads + (gqa->gate.matrix ? gqa->heads : 0)) * gqa->head_dim;
    attention.q = planner_buffer(planner, BUFFER_QKV, pass->count, attention.q_stride);
    plan_projection(planner, &layer->gqa.qkv, (GemmOp){.input = input, .y = attention.q});

    pass_enter(pass, PART_STORE);
    Task *task = planner_add(planner, TASK_STORE_KV, (Launch){.threads = STORE_WARPS * WARP_THREADS});
    task->store_kv = (StoreKv){.qkv = task_updates(task, attention.q, attention.q.elements),
                               .count = pass->count,
                               .stride = attention.q_stride,
                               .heads = gqa->heads,
                               .kv_heads = gqa->kv_heads,
                               .head_dim = gqa->head_dim,
                               .q_norm = layer->gqa.q_norm,
                               .k_norm = layer->gqa.k_norm,
                               .rotation = bind_rotation(task, pass, &gqa->rope, layer->gqa.rope),
                               .cache_indices = bind_cache_indices(task, pass),
                               .cache = attention.cache,
                               .key_factor = 1 / gqa->k_scale,
                               .value_factor = 1 / gqa->v_scale};
    task->launch.grid.x = CEIL_DIV(store_kv_warps(&task->store_kv), STORE_WARPS);
    if (pass->only_stores) return;

    pass_enter(pass, PART_ATTEND);
    attention.out = planner_buffer(planner, BUFFER_ATTENTION_OUT, pass->count, layer->gqa.o.k);
    attend_in_pages(pass, &attention);
    attend_long_chunks(pass, &attention, NULL);
    if (gqa->gate.matrix)
        plan_sigmoid_gate(planner,
                          (GateOp){.x = attention.out,
                                   .rows = pass->count,
                                   .width = gqa->heads * gqa->head_dim,
                                   .gates = view_from(attention.q, (size_t)all_heads * gqa->head_dim),
                                   .gate_stride = attention.q_stride});

    pass_enter(pass, PART_OUTPUT);
    pass_output(pass, &layer->gqa.o, attention.out, cache_scale(pass, gqa->v_scale));
}

typedef struct {
    View latents; /* a row is the query's latent, the KV latent, and the rotary key or the indexer's inputs */
    int latent_stride;
    GemmInput q_latent; /* normed */
    View q, absorbed;
} MlaRows;

static MlaRows project_latents(Pass *pass, const GpuLayer *layer, int record_values) {
    Planner *planner = pass->planner;
    const GpuMla *mla = &layer->mla;
    int q_latent_dim = mla->q_b.k;
    const Indexer *indexer = layer->op->mla.indexer;
    GemmInput input = pass_input(pass, layer, !indexer);
    MlaRows rows = {.latent_stride =
                        q_latent_dim + record_values + (indexer ? indexer_input_width(indexer) : 0)};
    rows.latents = planner_buffer(planner, BUFFER_LATENTS, pass->count, rows.latent_stride);
    plan_projection(
        planner, &mla->down,
        (GemmOp){
            .input = input, .y = rows.latents, .y_stride = rows.latent_stride, .epilogue = EPILOGUE_F32});

    input = (GemmInput){
        .x = rows.latents, .rows = pass->count, .stride = rows.latent_stride, .norm = mla->q_norm};
    if (mla->q_norm.kind != NORM_RMS || mla->q_b.orders ||
        !can_fuse_norm(planner->gpu, pass->count, mla->q_b.n, q_latent_dim) ||
        (indexer && (mla->indexer.q.orders ||
                     !can_fuse_norm(planner->gpu, pass->count, mla->indexer.q.n, q_latent_dim)))) {
        input = (GemmInput){.x = planner_buffer(planner, BUFFER_Q_LATENT, pass->count, q_latent_dim),
                            .rows = pass->count};
        plan_norm(planner, (NormOp){.x = rows.latents,
                                    .rows = pass->count,
                                    .width = q_latent_dim,
                                    .stride = rows.latent_stride,
                                    .norm = mla->q_norm,
                                    .out = input.x});
    }
    rows.q = planner_buffer(planner, BUFFER_Q, pass->count, mla->q_b.n);
    plan_gemm(planner, (GemmOp){.matrix = &mla->q_b, .input = input, .y = rows.q});
    rows.q_latent = input;
    return rows;
}

static StoreLatent bind_store(Task *task, const Pass *pass, const GpuLayer *layer, const MlaRows *rows,
                              CacheView cache) {
    const Mla *mla = &layer->op->mla;
    View latents = view_from(rows->latents, layer->mla.q_b.k);
    bool long_chunks = long_chunk_end(&pass->plan->model.attention, pass->count) > 0;
    if (long_chunks) task->writes |= BUFFER_BIT(rows->q.id);
    return (StoreLatent){.latents = task_reads(task, latents, latents.elements),
                         .count = pass->count,
                         .latent_stride = rows->latent_stride,
                         .latent_dim = mla->latent_dim,
                         .norm = layer->mla.kv_norm,
                         .rotation = bind_rotation(task, pass, &mla->rope, layer->mla.rope),
                         .cache_indices = bind_cache_indices(task, pass),
                         .cache = cache,
                         .factor = 1 / mla->kv_scale,
                         .q = (Bf16 *)task_reads(task, rows->q, rows->q.elements),
                         .absorbed = task_writes(task, rows->absorbed, rows->absorbed.elements),
                         .absorbed_rows = pass->rows->paged_rows,
                         .heads = mla->rope.dims ? mla->heads : 0,
                         .nope_dim = mla->nope_dim,
                         .rotates_q = long_chunks};
}

/* The two fill different parts of the absorbed queries, so for a few rows they share a launch. */
static void absorb_and_store(const Pass *pass, const GpuLayer *layer, const MlaRows *rows, CacheView cache) {
    enum { STORE_THREADS = 8 * WARP_THREADS, FEW_ROWS = 32 };
    Planner *planner = pass->planner;
    const Mla *mla = &layer->op->mla;
    GemmOp absorb = {.matrix = &layer->mla.keys,
                     .input = {.x = rows->q, .rows = pass->rows->paged_rows},
                     .x_head_step = mla->nope_dim + mla->rope.dims,
                     .y = rows->absorbed,
                     .y_head_step = cache.record_values};
    if (pass->count <= FEW_ROWS && uses_gemv(planner->gpu) &&
        mla->nope_dim <= REGISTER_GEMV_WARPS * REGISTER_GEMV_COLS) {
        Task *task = planner_add(planner, TASK_ABSORB_AND_STORE, (Launch){0});
        AbsorbAndStore *both = &task->absorb_and_store;
        both->absorb = bind_register_gemv(task, absorb);
        both->store = bind_store(task, pass, layer, rows, cache);
        task->launch.grid.x += CEIL_DIV(store_latent_warps(&both->store), both->absorb.grid.warps);
        return;
    }
    Task *task = planner_add(planner, TASK_STORE_LATENT, (Launch){.threads = STORE_THREADS});
    task->store_latent = bind_store(task, pass, layer, rows, cache);
    task->launch.grid.x = CEIL_DIV(WARP_THREADS * store_latent_warps(&task->store_latent), STORE_THREADS);
    if (absorb.input.rows) plan_gemm(planner, absorb);
}

void plan_mla(Pass *pass, const GpuLayer *layer) {
    Planner *planner = pass->planner;
    const Mla *mla = &layer->op->mla;
    float scale = cache_scale(pass, mla->kv_scale);
    int paged_rows = pass->rows->paged_rows;
    AttentionOp attention = attention_over(pass, mla->cache, mla->score_scale * scale);

    pass_enter(pass, PART_QKV);
    MlaRows rows = project_latents(pass, layer, attention.cache.record_values);

    pass_enter(pass, PART_STORE);
    attention.q_stride = mla->heads * attention.cache.record_values;
    attention.q = rows.absorbed = planner_buffer(planner, BUFFER_Q_ABSORBED, paged_rows, attention.q_stride);
    absorb_and_store(pass, layer, &rows, attention.cache);
    IndexerInputs index = {.values = view_from(rows.latents, (size_t)layer->mla.q_b.k + mla->latent_dim),
                           .stride = rows.latent_stride,
                           .q_latent = rows.q_latent};
    if (mla->indexer) plan_pool_keys(pass, layer, &attention, &index);
    if (pass->only_stores) return;

    /* Paged rows attend to the latents and then apply kv_b's value half. Long chunks expand the latents
     * instead, and overwrite whatever that GEMM made of their rows. */
    pass_enter(pass, PART_ATTEND);
    attention.out =
        planner_buffer(planner, BUFFER_LATENT_OUT, paged_rows, (size_t)mla->heads * mla->latent_dim);
    bool split = pass->program->cache_share.shift > 0;
    if (split) attention.lse = planner_buffer(planner, BUFFER_LSE, pass->count, mla->heads);
    if (mla->indexer)
        plan_sparse_attention(pass, layer, &attention, &index);
    else
        attend_in_pages(pass, &attention);
    View values =
        planner_buffer(planner, BUFFER_ATTENTION_OUT, pass->count, (size_t)mla->heads * mla->value_dim);
    if (paged_rows)
        plan_gemm(planner, (GemmOp){.matrix = &layer->mla.values,
                                    .input = {.x = attention.out, .rows = paged_rows},
                                    .y = values});
    attention.q = rows.q;
    attention.q_stride = layer->mla.q_b.n;
    attention.out = values;
    attend_long_chunks(pass, &attention, &layer->mla.kv_b);
    if (split) values = plan_merge_shares(pass, mla, values, attention.lse);

    pass_enter(pass, PART_OUTPUT);
    pass_output(pass, &layer->mla.o, values, scale);
}
