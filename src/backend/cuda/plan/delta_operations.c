#include "backend/cuda/plan/operations.h"

/* For the runs from `first_run` on. The state is read early too, but no task of this step before it writes
 * the same heads, and TASK_ROW_METADATA triggers only once earlier steps are complete. A snapshot goes to
 * pages that nothing in this step reads. */
static DeltaRule bind_runs(Task *task, const Pass *pass, int first_run) {
    const GpuPlan *plan = pass->plan;
    task->reads |= BUFFER_BIT(BUFFER_BATCH) | BUFFER_BIT(BUFFER_RECURRENT_STATE);
    task->writes |= BUFFER_BIT(BUFFER_RECURRENT_STATE) | BUFFER_BIT(BUFFER_KV_CACHE);
    return (DeltaRule){.shape = plan->model.deltas.shape,
                       .states = gpu_plan_delta_states(plan),
                       .kept = plan->kept_inputs,
                       .weights = plan->model.deltas.weights,
                       .runs = pass->batch->runs + first_run,
                       .rows = pass->batch->step.rows};
}

static Launch delta_launch(const Pass *pass, int runs, int shared_bytes) {
    return (Launch){.grid = {.x = pass->plan->model.deltas.shape.value_heads, .y = runs},
                    .threads = DELTA_WARPS * WARP_THREADS,
                    .shared_bytes = shared_bytes};
}

typedef struct {
    View qkv, logits, out;
    int qkv_stride, gate_at;
} DeltaBuffers;

static DeltaRule bind_layer(Task *task, const Pass *pass, const GpuDelta *delta, const DeltaBuffers *buffers,
                            int first_run) {
    DeltaRule rule = bind_runs(task, pass, first_run);
    task->early_reads = BUFFER_BIT(BUFFER_BATCH);
    rule.first_layer = delta->index;
    rule.qkv = task_reads(task, buffers->qkv, buffers->qkv.elements);
    rule.qkv_stride = buffers->qkv_stride;
    rule.gate_at = buffers->gate_at;
    rule.logits = (float *)task_reads(task, buffers->logits, buffers->logits.elements);
    rule.out_norm = delta->o_norm;
    rule.out = task_writes(task, buffers->out, buffers->out.elements);
    return rule;
}

static void add_chunks(const Pass *pass, const GpuDelta *delta, const DeltaBuffers *buffers, int first_run) {
    Planner *planner = pass->planner;
    const GpuBatch *batch = pass->batch;
    DeltaShape shape = pass->plan->model.deltas.shape;
    View activated =
        planner_buffer(planner, BUFFER_DELTA_ACTIVATED, pass->count, delta_shape_activated(shape));
    View chunk_rows = planner_buffer(planner, BUFFER_DELTA_CHUNK_ROWS, pass->count,
                                     shape.value_heads * sizeof(DeltaChunkRow));

    Task *task = planner_add(planner, TASK_DELTA_PREPARE_CHUNKS,
                             delta_launch(pass, batch->chunk_count, DELTA_PREPARE_SHARED_BYTES));
    DeltaRule *rule = &task->delta_prepare_chunks;
    *rule = bind_layer(task, pass, delta, buffers, first_run);
    rule->chunks = batch->chunks;
    if (shape.channel_decays) task->writes |= BUFFER_BIT(buffers->logits.id);
    rule->activated = task_writes(task, activated, activated.elements);
    rule->chunk_rows = task_writes(task, chunk_rows, chunk_rows.elements);

    task = planner_add(planner, TASK_DELTA_SCAN_CHUNKS,
                       delta_launch(pass, batch->chunk_runs, DELTA_SCAN_SHARED_BYTES));
    rule = &task->delta_scan_chunks;
    *rule = bind_layer(task, pass, delta, buffers, first_run);
    rule->activated = (Bf16 *)task_reads(task, activated, activated.elements);
    rule->chunk_rows = (DeltaChunkRow *)task_reads(task, chunk_rows, chunk_rows.elements);
}

/* The second halves of the low-rank decays and gate. Their inputs lie between v and the gate. */
static void project_up(const Pass *pass, const GpuDelta *delta, const DeltaBuffers *buffers) {
    DeltaShape shape = pass->plan->model.deltas.shape;
    GemmInput input = {.x = view_from(buffers->qkv, delta_shape_channels(shape)),
                       .rows = pass->count,
                       .stride = buffers->qkv_stride};
    plan_gemm(pass->planner, (GemmOp){.matrix = &delta->decay_up,
                                      .input = input,
                                      .y = buffers->logits,
                                      .y_stride = delta_shape_logit_stride(shape),
                                      .epilogue = EPILOGUE_F32});
    input.x = view_from(input.x, delta->decay_up.k);
    plan_gemm(pass->planner, (GemmOp){.matrix = &delta->gate_up,
                                      .input = input,
                                      .y = view_from(buffers->qkv, buffers->gate_at),
                                      .y_stride = buffers->qkv_stride});
}

static DeltaBuffers project_inputs(Pass *pass, const GpuLayer *layer) {
    Planner *planner = pass->planner;
    const GpuDelta *delta = &layer->delta;
    DeltaShape shape = pass->plan->model.deltas.shape;
    GemmInput input = pass_input(pass, layer, true);
    int logit_stride = delta_shape_logit_stride(shape);
    DeltaBuffers buffers = {.gate_at = delta_shape_channels(shape) + delta->decay_up.k + delta->gate_up.k};
    buffers.qkv_stride = buffers.gate_at + shape.value_heads * shape.value_dim;
    buffers.logits = planner_buffer(planner, BUFFER_DELTA_LOGITS, pass->count, logit_stride);
    buffers.qkv = planner_buffer(planner, BUFFER_QKV, pass->count, buffers.qkv_stride);
    plan_two_projections(planner, &delta->logits,
                         (GemmOp){.input = input,
                                  .y = view_from(buffers.logits, delta->decay_up.n),
                                  .y_stride = logit_stride,
                                  .epilogue = EPILOGUE_F32},
                         &delta->inputs,
                         (GemmOp){.input = input, .y = buffers.qkv, .y_stride = buffers.qkv_stride});
    if (shape.channel_decays) project_up(pass, delta, &buffers);
    return buffers;
}

/* Blocks that start early pile up on the SMs that fall free first, and then share one SM's bandwidth for
 * their states. With very few that is rare, and they would only wait longer for room. */
static Launch step_launch(const Pass *pass, int runs) {
    const Gpu *gpu = pass->planner->gpu;
    Launch launch = delta_launch(pass, runs, DELTA_STEP_SHARED_BYTES);
    int blocks = launch.grid.x * runs;
    if (gpu_loads_deeply(gpu) && blocks > gpu->sms / 6 && blocks <= gpu->sms)
        gpu_limit_occupancy(gpu, &launch, 1);
    return launch;
}

void plan_delta(Pass *pass, const GpuLayer *layer) {
    Planner *planner = pass->planner;
    const GpuDelta *delta = &layer->delta;

    pass_enter(pass, PART_QKV);
    DeltaBuffers buffers = project_inputs(pass, layer);

    pass_enter(pass, PART_RECUR);
    int step_runs = pass->batch->class.entries - pass->batch->chunk_runs;
    buffers.out = planner_buffer(planner, BUFFER_ATTENTION_OUT, pass->count, delta->o.k);
    if (step_runs) {
        Task *task = planner_add(planner, TASK_DELTA_STEP, step_launch(pass, step_runs));
        task->delta_step = bind_layer(task, pass, delta, &buffers, 0);
    }
    if (pass->batch->chunk_runs) add_chunks(pass, delta, &buffers, step_runs);

    pass_enter(pass, PART_OUTPUT);
    pass_output(pass, &delta->o, buffers.out, 1);
}

/* One launch serves all layers. The deferring runs are the first entries, and so the first drafters too. */
void plan_delta_replay(const Pass *pass, View last_rows) {
    int runs = pass->batch->deferring_runs;
    if (!runs) return;
    Launch launch = delta_launch(pass, runs, DELTA_STEP_SHARED_BYTES);
    launch.grid.z = pass->plan->model.deltas.count;
    Task *task = planner_add(pass->planner, TASK_DELTA_REPLAY, launch);
    task->delta_replay = bind_runs(task, pass, 0);
    task->delta_replay.last_rows = task_reads(task, last_rows, runs);
}
