#include "backend/cuda/plan/plan.h"

#include "backend/cuda/plan/graph_classes.h"
#include "backend/cuda/plan/halves.h"
#include "backend/cuda/plan/sparse_tasks.h"
#include "backend/cuda/plan/step_tasks.h"

/* Rows of logits are large, and a GEMM of so many already reads the head at little cost for each. */
enum { LEAST_SAMPLED_AT_ONCE = 64, MOST_SAMPLED_AT_ONCE = 128 };

static GpuSlots place_slots(Allocator *allocator, const Program *program, const Plan *sizes) {
    size_t count = sizes->limits.max_slots + 1;
    GpuSlots slots = {.history_stride = limits_positions(&sizes->limits) + 1,
                      .vocab = program->vocab,
                      .groups = program->cache_groups,
                      .table_pages = plan_table_pages(sizes)};
    slots.slots = allocator_take(allocator, count * sizeof(GpuSlot));
    slots.history = allocator_take(allocator, count * slots.history_stride * sizeof(int32_t));
    slots.token_states = allocator_take(allocator, count * slots.vocab * sizeof(uint32_t));
    slots.pages = allocator_take(allocator, count * slots.groups * slots.table_pages * sizeof(int32_t));
    return slots;
}

static void place_recurrent_state(GpuPlan *plan) {
    const GpuDeltas *deltas = &plan->model.deltas;
    const Limits *limits = &plan->sizes.limits;
    Allocator *allocator = &plan->allocator;
    if (!deltas->count) return;
    size_t before = allocator->used;
    plan->recurrent_state = allocator_take(allocator, limits->max_slots * recurrent_slot_bytes(plan));
    DeltaKept *kept = &plan->kept_inputs;
    kept->rows = limits->drafts ? limits_decode_rows(limits) : 0;
    size_t rows = (size_t)deltas->count * kept->rows;
    kept->qkv = allocator_take(allocator, rows * delta_shape_channels(deltas->shape) * sizeof(Bf16));
    kept->logits = allocator_take(allocator, rows * delta_shape_logit_stride(deltas->shape) * sizeof(float));
    plan->sizes.state_bytes = allocator->used - before;
    plan->sizes.snapshot_pages = (int)CEIL_DIV(recurrent_slot_bytes(plan), plan->sizes.page_bytes);
}

/* The rank sends an equal share of its sums to each of the others' slots in its own inbox. */
static PeerSlots place_imitated_slots(Allocator *allocator, int ranks, int hidden) {
    enum { PATIENCE_MS = 60 * 1000 };
    PeerSlots slots = {.ranks = ranks,
                       .max_rows = fused_max_rows(hidden),
                       .share = 1.0F / (float)ranks,
                       .patience_ms = PATIENCE_MS};
    slots.counts = allocator_take(allocator, PACK_COUNTS_BYTES);
    slots.inbox = allocator_take(allocator, (size_t)ranks * RANK_SLOTS_BYTES);
    for (size_t rank = 1; rank < (size_t)ranks; rank++)
        slots.to[rank - 1] = (uint8_t *)((uintptr_t)slots.inbox + rank * RANK_SLOTS_BYTES);
    return slots;
}

static void place_state(GpuPlan *plan, const Program *program) {
    const Limits *limits = &plan->sizes.limits;
    Allocator *allocator = &plan->allocator;
    size_t rows = limits->max_rows;
    size_t decode_rows = limits_decode_rows(limits);
    plan->slots = place_slots(allocator, program, &plan->sizes);
    plan->batch = (BatchLayout){
        .gpu = &plan->gpu, .program = program, .attention = &plan->model.attention, .plan = &plan->sizes};
    plan->batch.lengths = xcalloc(batch_max_tiles(&plan->batch), sizeof(TileLength));
    place_halves(plan);
    plan->batch.device = allocator_take(allocator, batch_max_bytes(&plan->batch));
    plan->masks = allocator_take(allocator, decode_rows * mask_words(program->vocab) * sizeof(uint32_t));
    plan->scores = allocator_take(allocator, rows * sizeof(TokenLogprob));
    plan->top = allocator_take(allocator, rows * limits->max_top * sizeof(TopLogprob));
    plan->drafts = allocator_take(allocator, limits->drafts ? limits->max_slots * sizeof(Drafts) : 0);
    if (plan->gpu.imitated_ranks)
        plan->peer_slots = place_imitated_slots(allocator, plan->gpu.imitated_ranks, program->hidden);
    if (program->ranks > 1 || plan->peer_slots.ranks) {
        plan->partial_sums = (View){.id = BUFFER_PARTIAL_SUMS, .elements = rows * program->hidden};
        plan->partial_sums.data = allocator_take(allocator, plan->partial_sums.elements * sizeof(float));
    }
    for (int stream = 0; stream < (plan->model.has_experts ? STREAM_COUNT : 1); stream++)
        plan->workspaces.split_k[stream] = allocator_take(allocator, SPLIT_K_FLOATS * sizeof(float));
    size_t usual_rows = limits->varies_depth ? (size_t)limits->max_slots : decode_rows;
    plan->rows_sampled_at_once =
        (int)MIN(rows, MIN(MAX(usual_rows, LEAST_SAMPLED_AT_ONCE), MOST_SAMPLED_AT_ONCE));
}

/* Plans steps only to learn what scratch they need. */
typedef struct {
    GpuPlan *plan;
    TaskList tasks;
    uint8_t *batch;
    Entry *entries;
} Probe;

static void probe_sampling(Probe *probe, const Step *step, StepClass class) {
    for (class.sharing = least_sharing(probe->plan->model.program); class.sharing < SHARINGS;
         class.sharing++) {
        GpuBatch batch = batch_write(&probe->plan->batch, step, class, probe->batch);
        plan_step(probe->plan, &batch, &probe->tasks);
        if (batch.halves[0].row_count) { /* other steps of this size cannot be halved */
            batch.halves[0].row_count = 0;
            plan_step(probe->plan, &batch, &probe->tasks);
        }
        if (!gpu_plan_may_screen(probe->plan, class)) continue;
        batch.class.screened = true;
        plan_step(probe->plan, &batch, &probe->tasks);
    }
}

/* Drafts after the second need what the second does. */
static void probe_class(Probe *probe, const Step *step, StepClass class) {
    const Limits *limits = &probe->plan->sizes.limits;
    class.mtp_drafts = gpu_plan_has_mtp(probe->plan) ? MIN(limits->drafts, 2) : 0;
    probe_sampling(probe, step, class);
}

/* A chunk of a prompt and then single rows, as late as they can start below the position `end`: `count`
 * entries with `rows` in all.
 */
static void probe_entries_below(Probe *probe, int rows, int count, int end) {
    const Limits *limits = &probe->plan->sizes.limits;
    for (int i = 0; i < count; i++) {
        int own = i ? 1 : rows - (count - 1);
        probe->entries[i] = (Entry){.position = MAX(0, MIN(end - 1, limits_positions(limits) - own)),
                                    .rows = own,
                                    .scored = own,
                                    .samples = 1,
                                    .mask = -1};
    }
    for (int fp8 = 0; fp8 <= (limits->fp8.codes && rows >= FP8_INPUT_PROMPT_ROWS); fp8++)
        probe_class(probe, &(Step){.entries = probe->entries, .entry_count = count},
                    (StepClass){.entries = count, .long_prompt = fp8});
}

/* The chunk both in the pages and as a long one, where its position decides that. */
static void probe_entries(Probe *probe, int rows, int count) {
    int end = long_chunk_end(&probe->plan->model.attention, rows - (count - 1));
    probe_entries_below(probe, rows, count, INT32_MAX);
    if (end > 0 && end < INT32_MAX) probe_entries_below(probe, rows, count, end);
}

/* The most rows with which a lone chunk can still attend in the pages, where it needs other buffers. */
static int most_paged_rows(const GpuPlan *plan) {
    const Limits *limits = &plan->sizes.limits;
    for (int rows = limits->max_rows;; rows--) {
        Entry last = {.position = limits_positions(limits) - rows, .rows = rows};
        if (!is_long_chunk(&plan->model.attention, &last)) return rows;
    }
}

/* Each of the first few, and then the powers of two. */
static int next_rows(int rows) { return rows <= GEMV_TOKENS ? rows + 1 : 2 << (31 - __builtin_clz(rows)); }

/* Buffers grow with the rows, but which of them are live together changes wherever another kernel takes over.
 * That happens among the first few numbers of rows, and later only at thresholds that a power of two and the
 * largest step bracket. With two entries, a step has split-KV beside a long chunk; with many, the most
 * drafts. tests/plan holds random steps against the result. */
static void measure_scratch(GpuPlan *plan) {
    const Limits *limits = &plan->sizes.limits;
    Probe probe = {.plan = plan,
                   .batch = xmalloc(batch_max_bytes(&plan->batch)),
                   .entries = xcalloc(limits->max_slots, sizeof(Entry))};
    for (int rows = 1;; rows = MIN(next_rows(rows), limits->max_rows)) {
        int many = MIN(rows, limits->max_slots);
        probe_entries(&probe, rows, 1);
        if (many > 1) probe_entries(&probe, rows, 2);
        if (many > 2) probe_entries(&probe, rows, many);
        if (rows == limits->max_rows) break;
    }
    probe_entries(&probe, most_paged_rows(plan), 1);
    for (StepClass class = {0}; next_graph_class(limits, gpu_plan_has_mtp(plan), &class);)
        probe_class(&probe, &(Step){0}, class);
    free(probe.tasks.tasks);
    free(probe.batch);
    free(probe.entries);
}

/* Multiply-adds a second that an SM reaches in prefill. Those of the H100 were measured, with either kind of
 * kernel. The smaller cards' follow from their data sheets, at the low end. */
static double sm_multiply_adds(const Gpu *gpu) {
    return gpu->wgmma ? 2.5e12 : gpu_has_small_sms(gpu) ? 0.5e12 : 1.3e12;
}

static size_t token_bytes(const GpuPlanOptions *options) {
    return cache_token_bytes(options->program, options->limits->cache_type, sizeof(Bf16));
}

/* Fitted to an H100. The link is taken to be PCIe. */
static StepTime step_time(const GpuPlanOptions *options) {
    static const double READ_EFFICIENCY = 0.865, OP_LAUNCH_SECONDS = 30e-6, OP_GAP_SECONDS = 5e-6;
    const Gpu *gpu = options->gpu;
    DeviceSpeed speed = {.bytes_per_second = READ_EFFICIENCY * gpu->bandwidth,
                         .multiply_adds_per_second = gpu->sms * sm_multiply_adds(gpu),
                         .fp32_multiply_adds_per_second = gpu->sms * 0.12e12,
                         .op_seconds = 10e-6,
                         .link_bytes_per_second = 20e9,
                         .cache_value_bytes = cache_value_bytes(options->limits)};
    StepTime time = step_time_of(options->program, &speed);
    if (!options->limits->varies_depth) return time;
    time.graph_entries = GRAPH_DRAFTING_ENTRIES;
    time.graph_depth = GRAPH_DEPTH;
    time.ungraphed_extra = options->program->op_count * OP_GAP_SECONDS;
    time.ungraphed_least = options->program->op_count * OP_LAUNCH_SECONDS;
    return time;
}

/* Tiles lie in the order of their rows, so a matrix begins with any shorter one. */
static void cut_draft_heads(GpuPlan *plan, const Program *program) {
    for (int cut = 0; program->draft_op_count && cut < HEAD_CUTS; cut++) {
        GpuLayer *head = &plan->draft_heads[cut];
        *head = plan->model.layers[program->op_count + program->draft_op_count - 1];
        head->table.n = head_tokens(head->table.n, cut);
    }
}

bool gpu_plan_open(GpuPlan *plan, const GpuPlanOptions *options, void *block, Error *error) {
    const Program *program = options->program;
    *plan = (GpuPlan){.gpu = *options->gpu,
                      .taps = options->taps,
                      .peer_slots = options->peer_slots,
                      .sizes = {.limits = *options->limits,
                                .page_tokens = KV_PAGE_TOKENS * share_ranks(program->cache_share),
                                .page_bytes = token_bytes(options) * KV_PAGE_TOKENS * program->cache_layers,
                                .time = step_time(options)},
                      .allocator.block = block,
                      .uploads.allocator = &plan->allocator};
    if (!gpu_model_lower(&plan->model, program, options->gpu, options->limits, &plan->uploads,
                         options->host_block, error))
        return false;
    plan->sizes.weight_bytes = plan->allocator.used;
    cut_draft_heads(plan, program);
    plan->screen = head_screen_describe(&plan->model, options->gpu);
    place_recurrent_state(plan);
    place_unfinished_blocks(plan);
    place_state(plan, program);
    plan->sizes.offload = offload_place_state(&plan->model.offload, &plan->allocator);
    if (options->scratch)
        plan->scratch = *options->scratch;
    else
        measure_scratch(plan);
    scratch_place(&plan->scratch, &plan->allocator);
    plan->sizes.scratch_bytes = plan->allocator.used - plan->sizes.weight_bytes - plan->sizes.state_bytes;

    size_t before = plan->allocator.used;
    head_screen_place(&plan->screen, &plan->model, options->gpu, &plan->sizes, &plan->allocator);
    plan->sizes.weight_bytes += plan->allocator.used - before;
    return true;
}

void gpu_plan_close(GpuPlan *plan) {
    uploads_free(&plan->uploads);
    offload_close(&plan->model.offload);
    free(plan->model.layers);
    plan->model.layers = NULL;
    free(plan->batch.lengths);
    plan->batch.lengths = NULL;
    free(plan->batch.half_entries);
    plan->batch.half_entries = NULL;
}

bool gpu_plan_sizes(const GpuPlanOptions *options, Plan *sizes, ScratchLayout *scratch, Error *error) {
    GpuPlan plan;
    bool ok = gpu_plan_open(&plan, options, NULL, error);
    if (ok) *sizes = plan.sizes;
    if (ok && scratch) *scratch = plan.scratch;
    gpu_plan_close(&plan);
    return ok;
}
