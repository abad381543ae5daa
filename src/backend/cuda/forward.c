#include "backend/cuda/forward.h"

#include "backend/cuda/tiling.h"

/* One pass through the layers. */
typedef struct {
    const Forward *forward;
    const Gpu *gpu;
    const Multiplier *multiplier;
    const Rows *rows;
    int count;
    ExpertSum owed; /* the next norm adds it, which saves a kernel */
} Pass;

static void open_routing(Route *route, const RowNeeds *needs, CudaDevice *device, size_t rows) {
    route->logit_stride = ROUND_UP(needs->experts, 2);
    route->logits = device_alloc(device, rows * route->logit_stride * sizeof(float));
    route_take_memory(route, device, rows * needs->chosen);
}

static void open_sampling(Forward *forward, CudaDevice *device, const Limits *limits) {
    size_t at_once = MIN(limits->max_rows, MIN(MAX(limits->max_slots, 64), 128)), rows = limits->max_rows;
    Sample *sample = &forward->sample;
    forward->draws_at_once = (int)at_once;
    sample->slots = forward->slots, sample->max_top = limits->max_top;
    sample->stride = ROUND_UP(forward->slots.vocab, 4);
    sample->logits = device_alloc(device, at_once * sample->stride * sizeof(float));
    sample->adjusted = device_alloc(device, at_once * sample->stride * sizeof(float));
    sample->masks =
        device_alloc(device, (size_t)limits->max_slots * mask_words(forward->slots.vocab) * sizeof(uint32_t));
    sample->summaries = device_alloc(device, at_once * VOCAB_SLICES * sizeof(SliceSummary));
    sample->scores = device_alloc(device, rows * sizeof(Score));
    sample->top = device_alloc(device, rows * limits->max_top * sizeof(Alternative));
}

static Slots open_slots(const Program *program, CudaDevice *device, const Plan *plan) {
    size_t count = plan->limits.max_slots + 1;
    Slots slots = {.history_stride = plan->limits.max_len + 1,
                   .vocab = program->vocab,
                   .groups = program->cache_groups,
                   .table_pages = plan_table_pages(plan)};
    slots.slots = device_alloc(device, count * sizeof(Slot));
    slots.history = device_alloc(device, count * slots.history_stride * sizeof(int32_t));
    slots.marks = device_alloc(device, count * slots.vocab * sizeof(uint32_t));
    slots.pages = device_alloc(device, count * slots.groups * slots.table_pages * sizeof(int32_t));
    return slots;
}

void forward_open(Forward *forward, const Network *network, CudaDevice *device, const Plan *plan) {
    const Program *program = network->program;
    size_t rows = plan->limits.max_rows;
    *forward = (Forward){.network = network,
                         .slots = open_slots(program, device, plan),
                         .cache_value_bytes = cache_value_bytes(&plan->limits)};
    const AttentionShape *shape = &network->attention;
    if (plan->limits.max_rows > shape->most_tiled_rows)
        forward->stretch =
            stretch_open(device, shape, network->needs.expanded, plan->limits.max_len, (int)rows);
    size_t reordered = rows * network->needs.reordered;
    if (reordered && shape->latent)
        reordered = MAX(reordered, (size_t)forward->stretch.positions * shape->value_dim);
    forward->multiplier = (Multiplier){&device->gpu, split_space_of(device),
                                       device_alloc(device, reordered * sizeof(Bf16)), NULL};
    RowFacts *facts = &forward->facts;
    facts->tokens = device_alloc(device, rows * sizeof(int32_t));
    facts->places = device_alloc(device, rows * MAX_CACHE_GROUPS * sizeof(int32_t));
    facts->rope_count = network->rope_count;
    for (int i = 0; i < network->rope_count; i++) {
        facts->ropes[i] = network->ropes[i];
        facts->turns[i] = device_alloc(device, rows * network->ropes[i].dims * sizeof(float));
    }
    forward->residual = device_alloc(device, rows * program->hidden * sizeof(float));
    forward->normed = device_alloc(device, rows * program->hidden * sizeof(Bf16));
    for (int i = 0; i < 3; i++)
        forward->work[i] = device_alloc(device, rows * network->needs.work[i] * sizeof(Bf16));
    forward->attention_parts = device_alloc(device, attention_part_bytes(&device->gpu));
    open_routing(&forward->route, &network->needs, device, rows);
    open_sampling(forward, device, &plan->limits);
}

static void read_clock(const Pass *pass, Part part) { launch_reading(pass->gpu, pass->rows->clock, part); }

static void pay_and_norm(Pass *pass, Norm norm) {
    const Forward *forward = pass->forward;
    if (norm.kind == NORM_NONE && !pass->owed.values) return;
    launch_norm(pass->gpu, &(NormRows){.x = forward->residual,
                                       .count = pass->count,
                                       .hidden = forward->network->program->hidden,
                                       .owed = pass->owed,
                                       .norm = norm,
                                       .out = forward->normed});
    pass->owed = (ExpertSum){0};
}

/* The start of a product with the layer's normed input. For a token or two, the product's kernel does the
 * norm. */
static Matmul normed_input(Pass *pass, const Layer *layer, bool may_fuse) {
    const Forward *forward = pass->forward;
    bool fused = may_fuse && layer->norm.kind == NORM_RMS && layer[1].norm.kind != NORM_NONE &&
                 !layer->reorders && can_fuse_norm(pass->gpu, pass->count, forward->network->program->hidden);
    pay_and_norm(pass, fused ? (Norm){0} : layer->norm);
    Matmul product = {.m = pass->count, .x = forward->normed};
    if (fused)
        product.norm = (InputNorm){layer->norm.weight, layer->norm.eps, forward->residual,
                                   forward->network->program->hidden};
    return product;
}

static void add_to_residual(const Pass *pass, const Weights *weights, const Bf16 *x) {
    multiply(pass->multiplier, weights,
             (Matmul){.m = pass->count, .x = x, .y = pass->forward->residual, .output = OUT_ADD});
}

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
    const Step *step = pass->rows->step;
    for (int i = 0, row = 0; i < step->entry_count; row += step->entries[i++].rows)
        if (step->entries[i].rows > attention->shape.most_tiled_rows)
            attend_long_chunk(pass->multiplier, &pass->forward->stretch, attention, expander,
                              &step->entries[i], row);
}

static void attend_tiles(const Pass *pass, Attention attention) {
    attention.tiles = pass->rows->decode_tiles, attention.tile_count = pass->rows->decode_tile_count;
    attention.read_once = true;
    if (attention.tile_count) launch_attention(pass->gpu, &attention);
    attention.tiles = pass->rows->prefill_tiles, attention.tile_count = pass->rows->prefill_tile_count;
    attention.prefill = true, attention.read_once = false;
    if (attention.tile_count) launch_attention(pass->gpu, &attention);
}

static void run_gqa(const Pass *pass, const Gqa *gqa, const GqaLayer *layer, Matmul input) {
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
                      .x_head_step = store->plain_dim + store->rotation.dims,
                      .y = store->absorbed,
                      .y_head_step = store->cache.record_values};
    if (pass->count <= 8 && !pass->gpu->only_wgmma) {
        product = product_with(pass->multiplier, keys, product);
        launch_absorb_and_store(pass->gpu, &product, store);
        return;
    }
    launch_store_latent(pass->gpu, store);
    if (product.m) multiply(pass->multiplier, keys, product);
}

static void run_mla(const Pass *pass, const Mla *mla, const MlaLayer *layer, Matmul input) {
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
    if (layer->q_norm.kind == NORM_RMS && !layer->q_b.orders && can_fuse_norm(pass->gpu, m, query_dim))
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
                                    mla->plain_dim, m > forward->network->attention.most_tiled_rows});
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

static void run_mlp(const Pass *pass, const MlpWeights *mlp, Matmul input, Bf16 *inner) {
    input.y = inner;
    multiply_gated(pass->multiplier, mlp, input);
    add_to_residual(pass, &mlp->down, inner);
}

static Route route_for(const Pass *pass, const Moe *moe, const MoeLayer *layer) {
    Route route = pass->forward->route;
    route.tokens = pass->count, route.choice_bias = layer->choice_bias, route.route = moe->route;
    route.normalize = moe->normalize, route.scale = moe->scale;
    route.expert_count = moe->expert_count, route.chosen = moe->chosen;
    route.run_rows = choose_run_rows(pass->gpu, pass->count * moe->chosen, moe->expert_count);
    return route;
}

/* The direct kernels would read the shared expert once for each token, so they take it only for a token or
 * two. */
static void run_moe(Pass *pass, const Layer *whole) {
    const Forward *forward = pass->forward;
    const Moe *moe = &whole->op->moe;
    const MoeLayer *layer = &whole->moe;
    Route route = route_for(pass, moe, layer);
    DirectExperts direct = {.route = route, .between = forward->work[0], .residual = forward->residual};
    bool few = runs_experts_directly(pass->gpu, pass->count);
    bool with_shared =
        few && moe->shared && pass->count <= 2 && direct_experts_of(&layer->experts, &layer->shared, &direct);
    bool directly = with_shared || (few && direct_experts_of(&layer->experts, NULL, &direct));

    Matmul input = normed_input(pass, whole, directly && (with_shared || !moe->shared)), logits = input;
    logits.y = (float *)route.logits, logits.y_stride = route.logit_stride, logits.output = OUT_F32;
    multiply(pass->multiplier, &layer->router, logits);

    if (!directly) launch_route(pass->gpu, &route);
    read_clock(pass, PART_ROUTER);
    if (moe->shared && !with_shared) {
        run_mlp(pass, &layer->shared, input, forward->work[2]);
        read_clock(pass, PART_SHARED);
    }
    if (directly) {
        direct.x = input.x, direct.norm = input.norm;
        launch_direct_experts(pass->gpu, &direct);
        read_clock(pass, PART_EXPERTS);
    } else {
        multiply_experts(pass->multiplier, &layer->experts, &route, input.x, forward->work[0],
                         forward->work[1]);
        pass->owed = (ExpertSum){forward->work[1], route.places, route.weights, moe->chosen};
        launch_experts_reading(pass->gpu, pass->rows->clock, route.runs, route.used_runs);
    }
}

static void run_layer(Pass *pass, const Layer *layer) {
    const Forward *forward = pass->forward;
    const Op *op = layer->op;

    switch (op->kind) {
    case OP_EMBED:
        launch_embed(pass->gpu, layer->table.packed, layer->table.k, layer->order, forward->facts.tokens,
                     pass->count, forward->residual);
        read_clock(pass, PART_EMBED);
        break;
    case OP_GQA: run_gqa(pass, &op->gqa, &layer->gqa, normed_input(pass, layer, true)); break;
    case OP_MLA: run_mla(pass, &op->mla, &layer->mla, normed_input(pass, layer, true)); break;
    case OP_MLP:
        run_mlp(pass, &layer->mlp, normed_input(pass, layer, true), forward->work[0]);
        read_clock(pass, PART_MLP);
        break;
    case OP_MOE: run_moe(pass, layer); break;
    case OP_HEAD: break;
    }
}

static void call_tap(Pass *pass, int op_index, TapFunction *tap, void *context) {
    size_t bytes = (size_t)pass->count * pass->forward->network->program->hidden * sizeof(float);
    float *residual = xmalloc(bytes);
    pay_and_norm(pass, (Norm){0});
    cudaMemcpyAsync(residual, pass->forward->residual, bytes, cudaMemcpyDeviceToHost, pass->gpu->stream);
    if (cudaStreamSynchronize(pass->gpu->stream) == cudaSuccess)
        tap(context, op_index, residual, pass->count);
    free(residual);
}

void forward_layers(const Forward *forward, const Rows *rows, TapFunction *tap, void *tap_context) {
    Pass pass = {forward, forward->multiplier.gpu, &forward->multiplier, rows, .count = rows->row_count};
    read_clock(&pass, PART_IDLE);
    launch_look_up_rows(pass.gpu, &forward->slots, rows->rows, pass.count, &forward->facts);
    for (int i = 0; i < forward->network->program->op_count - 1; i++) {
        run_layer(&pass, &forward->network->layers[i]);
        if (tap) call_tap(&pass, i, tap, tap_context);
    }
    pay_and_norm(&pass, (Norm){0});
}

void forward_draws(const Forward *forward, const Rows *rows) {
    int count = rows->draw_count;
    const Program *program = forward->network->program;
    const Layer *head = &forward->network->layers[program->op_count - 1];
    const Gpu *gpu = forward->multiplier.gpu;
    for (int first = 0; first < count; first += forward->draws_at_once) {
        Sample sample = forward->sample;
        sample.draws = rows->draws + first, sample.count = MIN(forward->draws_at_once, count - first);
        sample.scores += first, sample.top += (size_t)first * sample.max_top;
        launch_norm(gpu, &(NormRows){.x = forward->residual,
                                     .count = sample.count,
                                     .hidden = program->hidden,
                                     .rows = rows->draw_rows + first,
                                     .norm = head->norm,
                                     .out = forward->normed});
        multiply(&forward->multiplier, &head->table,
                 (Matmul){.m = sample.count,
                          .x = forward->normed,
                          .y = (float *)sample.logits,
                          .y_stride = sample.stride,
                          .output = OUT_F32,
                          .scale = head->op->head.scale});
        launch_reading(gpu, rows->clock, PART_HEAD);
        launch_sample(gpu, &sample);
        launch_reading(gpu, rows->clock, PART_SAMPLE);
    }
}
