#include "backend/cuda/plan/pass.h"

#include "backend/cuda/plan/gemv_tiling.h"
#include "backend/cuda/plan/stream_tasks.h"

static bool fuses_all_reduce(const Pass *pass) { return pass->count <= pass->plan->peer_slots.max_rows; }

Pass pass_start(Planner *planner, const GpuPlan *plan, const GpuBatch *batch, const BatchRows *rows,
                BufferId residual) {
    const Program *program = plan->model.program;
    Pass pass = {.planner = planner,
                 .plan = plan,
                 .program = program,
                 .batch = batch,
                 .rows = rows,
                 .count = rows->row_count};
    pass.residual = planner_buffer(planner, residual, pass.count, program->hidden);
    pass.sums = program->ranks > 1 || fuses_all_reduce(&pass) ? plan->partial_sums : pass.residual;
    return pass;
}

/* It triggers the next launch only as it ends, so the pass may read its results early, and all that came
 * before. */
static View add_row_metadata(Pass *pass, int ahead) {
    const GpuModel *model = &pass->plan->model;
    size_t rows = pass->count;
    size_t rotary_dims = 0;
    for (int i = 0; i < model->rope_count; i++) rotary_dims += model->ropes[i].dims;
    View tokens = planner_buffer(pass->planner, BUFFER_TOKENS, rows, 1);
    View cos_sin = planner_buffer(pass->planner, BUFFER_COS_SIN, rows, rotary_dims);
    pass->cache_indices = planner_buffer(pass->planner, BUFFER_CACHE_INDICES, rows, MAX_CACHE_GROUPS);

    Task *task = planner_add(pass->planner, TASK_ROW_METADATA,
                             (Launch){.grid.x = pass->count, .threads = MAX_HEAD_DIM / 2});
    task->reads = BUFFER_BIT(BUFFER_BATCH) | BUFFER_BIT(BUFFER_SEQUENCES) | BUFFER_BIT(BUFFER_PAGE_TABLES);
    RowMetadata *metadata = &task->row_metadata;
    *metadata =
        (RowMetadata){.slots = pass->plan->slots,
                      .rows = pass->rows->rows,
                      .ahead = ahead,
                      .share = pass->program->cache_share,
                      .spare_page = pass->plan->sizes.page_count,
                      .rope_count = model->rope_count,
                      .tokens = task_writes(task, tokens, rows),
                      .cache_indices = task_writes(task, pass->cache_indices, rows * MAX_CACHE_GROUPS)};
    for (int i = 0; i < model->rope_count; i++) {
        pass->cos_sin[i] = cos_sin;
        metadata->ropes[i] = model->ropes[i];
        metadata->cos_sin[i] = task_writes(task, cos_sin, rows * model->ropes[i].dims);
        cos_sin = view_from(cos_sin, rows * model->ropes[i].dims);
    }
    task->early_writes = task->writes;
    return tokens;
}

void pass_embed(Pass *pass, int ahead, View out) {
    const GpuLayer *layer = pass->plan->model.layers;
    size_t values = (size_t)pass->count * pass->program->hidden;
    View tokens = add_row_metadata(pass, ahead);
    Task *task = planner_add(pass->planner, TASK_EMBED, (Launch){.grid.x = pass->count, .threads = 256});
    task->matrices[0] = &layer->table;
    task->embed = (Embedding){.matrix = layer->table.tiled,
                              .first_token = pass->program->first_token,
                              .rows = layer->table.n,
                              .cols = layer->table.k,
                              .order = layer->order,
                              .tokens = task_reads(task, tokens, pass->count),
                              .out = task_writes(task, out, values)};
    pass_collective(pass, out, (Collective){.kind = COLLECTIVE_SUM_F32, .count = values});
}

static NormOp rows_of(const Pass *pass, View x) {
    return (NormOp){.x = x, .rows = pass->count, .width = pass->program->hidden, .pending = pass->pending};
}

static void add_fused_all_reduce(Pass *pass, Norm norm) {
    NormOp op = rows_of(pass, pass->sums);
    op.norm = norm;
    if (norm.kind != NORM_NONE) {
        op.out = pass->normed = planner_buffer(pass->planner, BUFFER_NORMED, op.rows, op.width);
        pass->normed_fp8 = (View){0};
    }
    plan_fused_all_reduce(pass->planner, op, pass->residual, &pass->plan->peer_slots);
    pass->pending = (Pending){0};
    pass->unreduced = false;
}

/* It adds up the squares in another order than the norm's own kernel does. */
static bool all_reduce_can_norm(const Pass *pass, Norm norm) {
    return norm.kind == NORM_RMS && pass->program->hidden <= MAX_FUSED_NORM_WIDTH &&
           gpu_has_clusters(pass->planner->gpu) && !pass->planner->gpu->invariant;
}

static void add_and_norm(Pass *pass, Norm norm) {
    if (pass->unreduced) {
        bool norms = all_reduce_can_norm(pass, norm);
        add_fused_all_reduce(pass, norms ? norm : (Norm){0});
        if (norms) return;
    }
    if (norm.kind == NORM_NONE && !pass->pending.add.values) return;
    NormOp op = rows_of(pass, pass->residual);
    op.norm = norm;
    if (norm.kind != NORM_NONE)
        op.out = pass->normed = planner_buffer(pass->planner, BUFFER_NORMED, op.rows, op.width);
    if (norm.kind != NORM_NONE && pass->planner->fp8_codes)
        op.fp8_out = planner_buffer(pass->planner, BUFFER_NORMED_FP8, op.rows, fp8_row_bytes(op.width));
    if (norm.kind != NORM_NONE) pass->normed_fp8 = op.fp8_out;
    plan_norm(pass->planner, op);
    pass->pending = (Pending){0};
}

void pass_flush(Pass *pass) {
    if (pass->streams.open) plan_streams_mean(pass);
    add_and_norm(pass, (Norm){0});
}

GemmInput pass_input(Pass *pass, const GpuLayer *layer, bool may_fuse) {
    const Op *op = layer->op;
    if (op->mixer) {
        plan_streams_input(pass, layer);
        return (GemmInput){.x = pass->normed, .rows = pass->count};
    }
    int matrix_rows = op->kind == OP_MLA ? op->mla.q_a.matrix->rows + op->mla.kv_a.matrix->rows : 0;
    bool fused = may_fuse && layer->norm.kind == NORM_RMS && !layer->next_shares_input &&
                 !layer->permutes_input &&
                 can_fuse_norm(pass->planner->gpu, pass->count, matrix_rows, pass->program->hidden);
    add_and_norm(pass, fused ? (Norm){0} : layer->norm);
    if (fused) return (GemmInput){.x = pass->residual, .rows = pass->count, .norm = layer->norm};
    return (GemmInput){.x = pass->normed, .fp8 = pass->normed_fp8, .rows = pass->count};
}

void pass_output(const Pass *pass, const GpuMatrix *matrix, View x, float scale) {
    plan_gemm(pass->planner, (GemmOp){.matrix = matrix,
                                      .input = {.x = x, .rows = pass->count},
                                      .y = pass->sums,
                                      .epilogue = EPILOGUE_ADD,
                                      .scale = scale});
}

/* The order in which NCCL adds depends on the size of the step. Where that must not show, every rank gathers
 * all the partial sums, and the next norm adds them in the order of the ranks. */
static void add_nccl_all_reduce(Pass *pass) {
    const Program *program = pass->program;
    bool gathers = pass->planner->gpu->invariant;
    int terms = gathers ? program->ranks : 1;
    size_t values = (size_t)pass->count * program->hidden;
    View all = planner_buffer(pass->planner, BUFFER_ALL_REDUCE, terms, values);
    NormOp op = rows_of(pass, pass->sums);
    op.out = view_from(all, gathers ? program->rank * values : 0);
    plan_all_reduce(pass->planner, op,
                    (Collective){.kind = gathers ? COLLECTIVE_ALL_GATHER : COLLECTIVE_SUM_BF16,
                                 .data = all.data,
                                 .count = gathers ? values * sizeof(Bf16) : values});
    pass->pending = (Pending){.add = {.values = all.data, .terms = terms}, .buffers = BUFFER_BIT(all.id)};
}

static void add_background_all_reduce(Pass *pass) {
    NormOp op = rows_of(pass, pass->sums);
    op.out = pass->background_sums;
    plan_all_reduce(pass->planner, op,
                    (Collective){.kind = COLLECTIVE_SUM_IN_BACKGROUND,
                                 .data = op.out.data,
                                 .count = (size_t)op.rows * op.width});
    pass->pending = (Pending){.add = {.values = op.out.data, .terms = 1}, .buffers = BUFFER_BIT(op.out.id)};
}

bool pass_reduces(const Pass *pass, const GpuLayer *layer) {
    return pass->program->ranks > 1 ? layer->op->reduces : !layer->next_shares_input;
}

void pass_all_reduce(Pass *pass, const GpuLayer *layer) {
    if (!pass_reduces(pass, layer) || pass->only_stores) return;
    if (pass->background_sums.elements)
        add_background_all_reduce(pass);
    else if (fuses_all_reduce(pass) && layer->op->mixer)
        add_fused_all_reduce(pass, (Norm){0});
    else if (fuses_all_reduce(pass))
        pass->unreduced = true;
    else if (pass->program->ranks > 1)
        add_nccl_all_reduce(pass);
}

void pass_collective(const Pass *pass, View view, Collective collective) {
    if (pass->program->ranks == 1) return;
    Task *task = planner_add(pass->planner, TASK_COLLECTIVE, (Launch){0});
    collective.data = task_updates(task, view, view.elements);
    task->collective = collective;
}

void pass_tap(const Pass *pass, View values, Tap tap) {
    if (!pass->plan->taps) return;
    Task *task = planner_add(pass->planner, TASK_TAP, (Launch){0});
    tap.values = task_reads(task, values, (size_t)tap.rows * tap.stride);
    task->tap = tap;
}
