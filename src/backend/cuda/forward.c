#include "backend/cuda/forward.h"

#include "backend/cuda/pass.h"
#include "model/shard.h"

static void open_routing(Route *route, const RowNeeds *needs, CudaDevice *device, size_t rows) {
    route->logit_stride = ROUND_UP(needs->experts, 2);
    route->logits = device_alloc(device, rows * route->logit_stride * sizeof(float));
    route_take_memory(route, device, rows * needs->top_k);
}

static void open_sampling(Forward *forward, CudaDevice *device, const Limits *limits) {
    size_t at_once = MIN(limits->max_rows, MIN(MAX(limits_decode_rows(limits), 64), 128)),
           rows = limits->max_rows;
    const Program *program = forward->network->program;
    Sample *sample = &forward->sample;
    forward->draws_at_once = (int)at_once;
    sample->slots = forward->slots, sample->max_top = limits->max_top, sample->appends = !limits->drafts;
    sample->stride = ROUND_UP(forward->slots.vocab, 4);
    sample->logits = device_alloc(device, at_once * sample->stride * sizeof(float));
    sample->first_token = program->first_token,
    sample->end_token = shard_first_token(program, program->rank + 1);
    /* The ranks' shares are gathered there too. */
    sample->adjusted =
        device_alloc(device, at_once * program->ranks * logit_share_stride(program) * sizeof(float));
    sample->masks = device_alloc(device, (size_t)limits_decode_rows(limits) *
                                             mask_words(forward->slots.vocab) * sizeof(uint32_t));
    sample->summaries = device_alloc(device, at_once * VOCAB_SLICES * sizeof(SliceSummary));
    sample->scores = device_alloc(device, rows * sizeof(Score));
    sample->top = device_alloc(device, rows * limits->max_top * sizeof(Alternative));
}

static void open_drafting(Forward *forward, CudaDevice *device, const Limits *limits) {
    size_t slots = limits->max_slots;
    forward->drafting = (Drafting){forward->slots,
                                   limits->drafts,
                                   limits->ngram_min,
                                   limits->ngram_max,
                                   .last_rows = device_alloc(device, slots * sizeof(int32_t)),
                                   .out = device_alloc(device, slots * limits->drafts * sizeof(int32_t))};
    forward->draft_states = device_alloc(device, slots * forward->network->program->hidden * sizeof(float));
}

static Slots open_slots(const Program *program, CudaDevice *device, const Plan *plan) {
    size_t count = plan->limits.max_slots + 1;
    Slots slots = {.history_stride = limits_positions(&plan->limits) + 1,
                   .vocab = program->vocab,
                   .groups = program->cache_groups,
                   .table_pages = plan_table_pages(plan)};
    slots.slots = device_alloc(device, count * sizeof(Slot));
    slots.history = device_alloc(device, count * slots.history_stride * sizeof(int32_t));
    slots.marks = device_alloc(device, count * slots.vocab * sizeof(uint32_t));
    slots.pages = device_alloc(device, count * slots.groups * slots.table_pages * sizeof(int32_t));
    return slots;
}

void forward_open(Forward *forward, const Network *network, CudaDevice *device, const Plan *plan,
                  const Nccl *nccl) {
    const Program *program = network->program;
    size_t rows = plan->limits.max_rows;
    *forward = (Forward){.network = network,
                         .device = device,
                         .slots = open_slots(program, device, plan),
                         .cache_value_bytes = cache_value_bytes(&plan->limits),
                         .nccl = nccl};
    const AttentionShape *shape = &network->attention;
    if (plan->limits.max_rows > shape->most_tiled_rows)
        forward->stretch =
            stretch_open(device, shape, network->needs.expanded, plan->limits.max_len, (int)rows);
    size_t reordered = rows * network->needs.reordered;
    if (reordered && shape->latent)
        reordered = MAX(reordered, (size_t)forward->stretch.positions * shape->value_dim);
    forward->multiplier = (Multiplier){&device->gpu, split_space_of(device),
                                       device_alloc(device, reordered * sizeof(Bf16)), NULL};
    if (network->needs.experts)
        forward->aside = (Multiplier){&device->side, split_space_of(device), NULL, NULL};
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
    if (nccl) {
        forward->terms = device_alloc(device, rows * program->hidden * sizeof(float));
        forward->sent = device_alloc(device, rows * program->hidden * sizeof(Bf16) *
                                                 (device->gpu.invariant ? program->ranks : 1));
    }
    for (int i = 0; i < 3; i++)
        forward->work[i] = device_alloc(device, rows * network->needs.work[i] * sizeof(Bf16));
    forward->attention_parts = device_alloc(device, attention_part_bytes(&device->gpu));
    open_routing(&forward->route, &network->needs, device, rows);
    open_sampling(forward, device, &plan->limits);
    if (plan->limits.drafts) open_drafting(forward, device, &plan->limits);
}

static void call_tap(const Pass *pass, Tap tap, int op_index, const float *values, int rows, int width,
                     int stride) {
    float *copy = xmalloc((size_t)rows * width * sizeof(float));
    cudaMemcpy2DAsync(copy, width * sizeof(float), values, stride * sizeof(float), width * sizeof(float),
                      rows, cudaMemcpyDeviceToHost, pass->gpu->stream);
    if (cudaStreamSynchronize(pass->gpu->stream) == cudaSuccess)
        tap.function(tap.context, op_index, copy, rows);
    free(copy);
}

void forward_layers(const Forward *forward, const Rows *rows) {
    const Program *program = forward->network->program;
    Pass pass = pass_over(forward, rows, forward->residual);
    read_clock(&pass, PART_IDLE);
    if (rows->verifying.rows) launch_add_lengths(pass.gpu, &forward->slots, &rows->verifying);
    for (int i = 0; i < program->op_count - 1; i++) {
        pass_run(&pass, &forward->network->layers[i]);
        if (!forward->tap.function) continue;
        pass_pay(&pass);
        call_tap(&pass, forward->tap, i, pass.residual, pass.count, program->hidden, program->hidden);
    }
    pass_pay(&pass);
}

/* The pass has one row for each drafter. */
static void pick_drafts(Pass *pass, const Layer *head, Drafting drafting, int index) {
    const Forward *forward = pass->forward;
    const Program *program = forward->network->program;
    pass_pay(pass);
    for (int first = 0; first < drafting.count; first += forward->draws_at_once) {
        int count = MIN(forward->draws_at_once, drafting.count - first);
        pass_head(pass, head, NULL, first, count);
        launch_search_drafts(pass->gpu, &drafting, &forward->sample, first, count, index);
        compare_winners(pass, count);
        launch_write_drafts(pass->gpu, &drafting, &forward->sample, first, count, index);
        if (forward->tap.function)
            call_tap(pass, forward->tap, program->op_count + index, forward->sample.logits, count,
                     program->vocab, forward->sample.stride);
    }
}

/* Every row fills the MTP layer's cache, but only those that drafts start from go on to its experts. */
static void predict_drafts(const Forward *forward, const Rows *rows, const Rows *further, Drafting drafting) {
    const Program *program = forward->network->program;
    const Layer *eh_proj = forward->network->layers + program->op_count, *attention = eh_proj + 1,
                *experts = eh_proj + 2, *head = eh_proj + 3;
    Pass all = pass_over(forward, rows, forward->residual),
         few = pass_over(forward, further, forward->draft_states);
    all.clock = (Clock){0};
    pass_run(&all, eh_proj);
    pass_run(&all, attention);
    if (!drafting.count) return;
    pass_pay(&all);
    launch_pick_rows(all.gpu, all.residual, program->hidden * sizeof(float), drafting.last_rows, NULL,
                     drafting.count, few.residual);
    for (int i = 0; i < drafting.drafts; i++) {
        if (i > 0) pass_run(&few, eh_proj), pass_run(&few, attention);
        pass_run(&few, experts);
        pick_drafts(&few, head, drafting, i);
    }
}

static void make_drafts(const Forward *forward, const Rows *rows, const Rows *further) {
    const Gpu *gpu = forward->multiplier.gpu;
    Drafting drafting = forward->drafting;
    drafting.drafters = further->drafters, drafting.count = further->row_count;
    drafting.rows = further->rows, drafting.tiles = further->tiles;
    if (drafting.count) {
        drafting.tiles_each = further->tile_count / drafting.count;
        launch_accept(gpu, &drafting, forward->sample.scores);
    }
    if (forward->network->program->draft_op_count)
        predict_drafts(forward, rows, further, drafting);
    else if (drafting.count)
        launch_look_up_drafts(gpu, &drafting);
    launch_reading(gpu, rows->clock, PART_DRAFT);
}

void forward_draws(const Forward *forward, const Rows *rows, const Rows *further) {
    const Layer *head = &forward->network->layers[forward->network->program->op_count - 1];
    Pass pass = pass_over(forward, rows, forward->residual);
    for (int first = 0; first < rows->draw_count; first += forward->draws_at_once) {
        Sample sample = forward->sample;
        sample.draws = rows->draws + first,
        sample.count = MIN(forward->draws_at_once, rows->draw_count - first);
        sample.scores += first, sample.top += (size_t)first * sample.max_top;
        if (rows->whole_rows) sample.first_token = 0, sample.end_token = sample.slots.vocab;
        pass_head(&pass, head, rows->draw_rows + first, 0, sample.count);
        read_clock(&pass, PART_HEAD);
        launch_summarize(pass.gpu, &sample);
        if (!rows->whole_rows) compare_winners(&pass, sample.count);
        launch_finish_draws(pass.gpu, &sample);
        read_clock(&pass, PART_SAMPLE);
    }
    if (forward->drafting.drafts) make_drafts(forward, rows, further);
}
