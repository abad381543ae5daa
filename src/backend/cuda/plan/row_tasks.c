#include "backend/cuda/plan/row_tasks.h"

static PendingAdd bind_pending(Task *task, const Pending *pending) {
    task->reads |= pending->buffers;
    task->early_reads =
        pending->buffers & (BUFFER_BIT(BUFFER_SORTED_ROWS) | BUFFER_BIT(BUFFER_TOP_K_WEIGHTS));
    return pending->add;
}

static NormRows bind_rows(Task *task, const NormOp *op) {
    if (op->picked) task->reads |= BUFFER_BIT(BUFFER_BATCH);
    CHECK(!op->picked || !op->pending.add.values);
    size_t inputs = (size_t)(op->rows - 1) * (op->stride ? op->stride : op->width) + op->width;
    return (NormRows){.x = (float *)task_reads(task, op->x, inputs),
                      .count = op->rows,
                      .hidden = op->width,
                      .stride = op->stride,
                      .rows = op->picked,
                      .pending = bind_pending(task, &op->pending),
                      .norm = op->norm,
                      .out = op->out.data ? task_writes(task, op->out, (size_t)op->rows * op->width) : NULL};
}

void plan_norm(Planner *planner, NormOp op) {
    /* Few rows end soonest with many threads each. Many rows need small blocks, to keep enough loads in
     * flight. */
    bool few = op.rows <= planner->gpu->sms || planner->gpu->invariant;
    int vectors = few && op.width <= MAX_HIDDEN / 2 && !op.fp8_out.data ? 2 : 4;
    int threads = ROUND_UP(CEIL_DIV(op.width / 4, vectors), WARP_THREADS);
    Task *task = planner_add(planner, TASK_NORM, (Launch){.grid.x = op.rows, .threads = threads});
    task->norm = bind_rows(task, &op);
    task->norm.vectors = vectors;
    if (op.fp8_out.data) task->norm.fp8_out = task_writes(task, op.fp8_out, op.fp8_out.elements);
    if (op.pending.add.values) task->writes |= BUFFER_BIT(op.x.id);
}

void plan_all_reduce(Planner *planner, NormOp op, Collective collective) {
    int threads = MIN(1024, ROUND_UP(op.width / 4, WARP_THREADS));
    Task *task = planner_add(planner, TASK_ALL_REDUCE, (Launch){.grid.x = op.rows, .threads = threads});
    task->all_reduce = (AllReduce){.partial_sums = bind_rows(task, &op), .collective = collective};
    task->writes |= BUFFER_BIT(op.x.id);
}

/* Whether the latest task is the only one that has added to the sums since they were emptied, and adds to
 * each of them once. */
static bool has_one_addend(const TaskList *list, BufferId sums) {
    Task *task = &list->tasks[list->count - 1];
    Gemm *gemms[2];
    if (!(task->writes & BUFFER_BIT(sums)) ||
        (task_gemms(task, gemms) != 1 && task->kind != TASK_DIRECT_DOWN))
        return false;
    while (task-- > list->tasks)
        if (task->writes & BUFFER_BIT(sums))
            return task->kind == TASK_FUSED_ALL_REDUCE || task->kind == TASK_ALL_REDUCE;
    return true;
}

Task *plan_fused_all_reduce(Planner *planner, NormOp op, View residual, const PeerSlots *slots) {
    int values = op.rows * op.width;
    CHECK(values <= SLOT_VALUES && op.width % PACK_VALUES == 0);
    CHECK(!op.pending.add.values || op.pending.add.rows);
    bool may_poll = has_one_addend(planner->list, op.x.id) && !op.pending.add.values;
    bool norms = op.norm.kind != NORM_NONE;
    CHECK(!norms || (op.norm.kind == NORM_RMS && op.width <= MAX_FUSED_NORM_WIDTH));
    int row_blocks = CEIL_DIV(op.width, FUSED_BLOCK_VALUES);
    Launch by_rows = {
        .grid = {.x = row_blocks, .y = op.rows}, .threads = FUSED_THREADS, .cluster = row_blocks};
    Task *task = planner_add(planner, TASK_FUSED_ALL_REDUCE,
                             norms ? by_rows : launch_for_each(values / PACK_VALUES, FUSED_THREADS));
    task->reads = task->writes = BUFFER_BIT(BUFFER_PACK_COUNTS);
    task->optional_reads = may_poll ? BUFFER_BIT(residual.id) | BUFFER_BIT(BUFFER_PACK_COUNTS) : 0;
    task->fused_all_reduce = (FusedAllReduce){.slots = *slots,
                                              .sums = task_updates(task, op.x, values),
                                              .residual = task_updates(task, residual, values),
                                              .rows = op.rows,
                                              .hidden = op.width,
                                              .pending = bind_pending(task, &op.pending),
                                              .norm = op.norm,
                                              .normed = norms ? task_writes(task, op.out, values) : NULL};
    return task;
}

void plan_sigmoid_gate(Planner *planner, GateOp op) {
    bool by_row = buffer_type(op.gates.id) == ELEMENT_F32;
    Task *task = planner_add(planner, TASK_SIGMOID_GATE, launch_for_each(op.rows * (op.width / 8), 256));
    const void *gates =
        task_reads(task, op.gates, (size_t)(op.rows - 1) * op.gate_stride + (by_row ? 1 : op.width));
    task->sigmoid_gate = (SigmoidGate){.x = task_updates(task, op.x, (size_t)op.rows * op.width),
                                       .rows = op.rows,
                                       .width = op.width,
                                       .gates = by_row ? NULL : gates,
                                       .row_gates = by_row ? gates : NULL,
                                       .gate_stride = op.gate_stride};
}
