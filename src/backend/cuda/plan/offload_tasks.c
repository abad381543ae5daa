#include "backend/cuda/plan/offload_tasks.h"

/* Enough reads in flight for PCIe 5. */
enum { FETCH_BLOCKS = 32 };

/* With so many rows for each expert on average, even an uneven router leaves few experts out. */
enum { STREAMED_ROWS_PER_EXPERT = 16 };

/* No step with a graph has any. */
static int prompt_rows(const GpuBatch *batch) {
    int rows = 0;
    for (int i = 0, first = 0; i < batch->step.entry_count; first += batch->step.entries[i++].rows)
        if (first >= batch->verifying_rows && batch->step.entries[i].rows > 1)
            rows += batch->step.entries[i].rows;
    return rows;
}

static bool streams_ahead(const Pass *pass) {
    const GpuOffload *offload = &pass->plan->model.offload;
    if (!offload->layer_count || !prompt_rows(pass->batch)) return false;
    const Moe *moe = &offload->layers->op->moe;
    return pass->count * moe->top_k >= STREAMED_ROWS_PER_EXPERT * moe->expert_count;
}

static ExpertBits absent_experts(const GpuOffload *offload, const OffloadedLayer *layer) {
    ExpertBits absent = {0};
    for (int expert = 0; expert < layer->experts.count; expert++)
        if (!offload->known_slots || offload->known_slots[layer->experts.first + expert] == NO_SLOT)
            absent.words[expert / 32] |= 1U << (expert % 32);
    return absent;
}

/* Past the last layer, the task only waits. */
static void add_stream(const Pass *pass, const OffloadedLayer *layer) {
    const GpuOffload *offload = &pass->plan->model.offload;
    Task *task = planner_add(pass->planner, TASK_STREAM_EXPERTS, (Launch){0});
    if (layer == offload->layers + offload->layer_count) return;
    task->stream_experts = (StreamExperts){.host = layer->experts.host,
                                           .staging = layer->staging,
                                           .expert_bytes = offload->pools[layer->pool].expert_bytes,
                                           .count = layer->experts.count,
                                           .wanted = absent_experts(offload, layer)};
}

void plan_first_stream(const Pass *pass) {
    if (streams_ahead(pass)) add_stream(pass, pass->plan->model.offload.layers);
}

static void bind_runs(Task *task, const ExpertRows *sorted) {
    Route *route = &task->fetch_experts.route;
    route->max_runs = sorted->run_count;
    route->runs = (ExpertRun *)bind_expert_runs(task, sorted);
}

static void bind_top_k(const Pass *pass, Task *task, ExpertsOp *op) {
    FetchExperts *fetch = &task->fetch_experts;
    Route *route = &fetch->route;
    CHECK(route->tokens <= NOTICE_TOKENS && route->top_k <= NOTICES_PER_TOKEN);
    route->logits = task_reads(task, op->logits, (size_t)route->tokens * route->logit_stride);
    route->top_k_ids = task_writes(task, op->top_k_ids, op->top_k_ids.elements);
    route->top_k_weights = task_writes(task, op->top_k_weights, op->top_k_weights.elements);
    op->fetched = (FetchedExperts){.board = fetch->board,
                                   .polls = pass->plan->model.offload.layer_count > 1,
                                   .alike = op->experts->gate.alike};
}

void plan_expert_fetch(const Pass *pass, const GpuLayer *layer, ExpertsOp *op, const ExpertRows *sorted) {
    const GpuOffload *offload = &pass->plan->model.offload;
    const OffloadedLayer *offloaded = layer->moe.offloaded;
    if (!offloaded) return;
    FetchExperts fetch = {.route = op->route,
                          .board = offload->board,
                          .layer = offloaded->experts,
                          .pool = offload->pools[offloaded->pool],
                          .residency = offload->residency,
                          .staging = offloaded->staging,
                          .admits = !prompt_rows(pass->batch)};
    fetch.board.layer = (int)(offloaded - offload->layers) + 1;
    fetch.route.tokens = pass->count;
    fetch.forced_miss_share = fetch.admits ? offload->forced_miss_share : -1;
    pass_enter(pass, PART_FETCH);
    if (streams_ahead(pass)) {
        add_stream(pass, offloaded + 1);
        fetch.streamed = absent_experts(offload, offloaded);
    }
    if (!sorted) {
        op->top_k_ids = planner_buffer(pass->planner, BUFFER_TOP_K_IDS, pass->count, op->route.top_k);
        op->top_k_weights = planner_buffer(pass->planner, BUFFER_TOP_K_WEIGHTS, pass->count, op->route.top_k);
    }

    Task *task = planner_add(pass->planner, TASK_FETCH_EXPERTS,
                             (Launch){.grid.x = FETCH_BLOCKS, .threads = FETCH_THREADS});
    task->fetch_experts = fetch;
    task->reads = task->early_reads = task->writes = BUFFER_BIT(BUFFER_EXPERT_POOL);
    if (sorted)
        bind_runs(task, sorted);
    else
        bind_top_k(pass, task, op);
}
