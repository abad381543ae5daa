#include "backend/cuda/plan/row_tasks.h"

static NormRows bind_rows(Task *task, const NormOp *op) {
    task->reads |= op->pending.buffers | (op->picked ? BUFFER_BIT(BUFFER_BATCH) : 0);
    CHECK(!op->picked || !op->pending.add.values);
    task->early_reads =
        op->pending.buffers & (BUFFER_BIT(BUFFER_SORTED_ROWS) | BUFFER_BIT(BUFFER_TOP_K_WEIGHTS));
    size_t inputs = (size_t)(op->rows - 1) * (op->stride ? op->stride : op->width) + op->width;
    return (NormRows){.x = (float *)task_reads(task, op->x, inputs),
                      .count = op->rows,
                      .hidden = op->width,
                      .stride = op->stride,
                      .rows = op->picked,
                      .pending = op->pending.add,
                      .norm = op->norm,
                      .out = op->out.data ? task_writes(task, op->out, (size_t)op->rows * op->width) : NULL};
}

void plan_norm(Planner *planner, NormOp op) {
    /* Few rows end soonest with many threads each. Many rows need small blocks, to keep enough loads in
     * flight. */
    bool few = op.rows <= planner->gpu->sms || planner->gpu->invariant;
    int vectors = few && op.width <= MAX_HIDDEN / 2 ? 2 : 4;
    int threads = ROUND_UP(CEIL_DIV(op.width / 4, vectors), WARP_THREADS);
    Task *task = planner_add(planner, TASK_NORM, (Launch){.grid.x = op.rows, .threads = threads});
    task->norm = bind_rows(task, &op);
    task->norm.vectors = vectors;
    if (op.pending.add.values) task->writes |= BUFFER_BIT(op.x.id);
}

void plan_all_reduce(Planner *planner, NormOp op, Collective collective) {
    int threads = MIN(1024, ROUND_UP(op.width / 4, WARP_THREADS));
    Task *task = planner_add(planner, TASK_ALL_REDUCE, (Launch){.grid.x = op.rows, .threads = threads});
    task->all_reduce = (AllReduce){.partial_sums = bind_rows(task, &op), .collective = collective};
    task->writes |= BUFFER_BIT(op.x.id);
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
