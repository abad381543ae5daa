#include "backend/cuda/plan/step_tasks.h"

#include "backend/cuda/plan/halves.h"
#include "backend/cuda/plan/offload_tasks.h"
#include "backend/cuda/plan/operations.h"
#include "backend/cuda/plan/sampling_tasks.h"

void plan_updates(GpuPlan *plan, const GpuBatch *batch, TaskList *list) {
    Planner planner = planner_start(&plan->gpu, &plan->scratch, list);
    if (batch->admission_count) {
        Task *task =
            planner_add(&planner, TASK_ADMIT, (Launch){.grid.x = batch->admission_count, .threads = 1024});
        task->reads = BUFFER_BIT(BUFFER_BATCH);
        task->writes = BUFFER_BIT(BUFFER_SEQUENCES);
        task->admit = (Admit){.slots = plan->slots, .admissions = batch->admissions, .words = batch->words};
    }
    if (batch->page_update_count) {
        Task *task = planner_add(&planner, TASK_UPDATE_PAGES, launch_for_each(batch->page_update_count, 256));
        task->reads = BUFFER_BIT(BUFFER_BATCH);
        task->writes = BUFFER_BIT(BUFFER_PAGE_TABLES);
        task->update_pages = (UpdatePages){
            .slots = plan->slots, .updates = batch->page_updates, .count = batch->page_update_count};
    }
    if (batch->restore_count) {
        Grid grid = {.x = 4 * plan->gpu.sms, .y = batch->restore_count};
        Task *task = planner_add(&planner, TASK_RESTORE_STATES, (Launch){.grid = grid, .threads = 512});
        task->reads = BUFFER_BIT(BUFFER_BATCH) | BUFFER_BIT(BUFFER_KV_CACHE);
        task->writes = BUFFER_BIT(BUFFER_RECURRENT_STATE);
        task->restore_states = (RestoreStates){
            .states = gpu_plan_delta_states(plan), .copies = batch->restores, .words = batch->words};
    }
    planner_finish(&planner, &plan->workspaces);
}

static void add_lengths(const Pass *pass) {
    const GpuBatch *batch = pass->batch;
    Task *task = planner_add(pass->planner, TASK_ADD_LENGTHS,
                             launch_for_each(MAX(batch->verifying_rows, batch->verifying_tiles), 256));
    task->reads = BUFFER_BIT(BUFFER_BATCH) | BUFFER_BIT(BUFFER_SEQUENCES);
    task->writes = BUFFER_BIT(BUFFER_BATCH);
    task->add_lengths = (AddLengths){.slots = pass->plan->slots,
                                     .rows = batch->step.rows,
                                     .tiles = batch->step.tiles,
                                     .sample_rows = batch->sample_rows,
                                     .row_count = batch->verifying_rows,
                                     .tile_count = batch->verifying_tiles};
}

static void add_operation(Pass *pass, const GpuLayer *layer) {
    switch (layer->op->kind) {
    case OP_GQA: plan_gqa(pass, layer); break;
    case OP_MLA: plan_mla(pass, layer); break;
    case OP_DELTA: plan_delta(pass, layer); break;
    case OP_MLP: plan_mlp(pass, layer); break;
    case OP_MOE: plan_moe(pass, layer); break;
    default: CHECK(false);
    }
    pass_all_reduce(pass, layer);
}

/* Each half in turn goes as far as its next all-reduce. */
static void add_layers_in_halves(StepPlanner *step, int end) {
    Pass *pass = &step->pass;
    const GpuLayer *layers = pass->plan->model.layers;
    if (step->next_op == 0) {
        pass_embed(pass, 0, pass->residual);
        halves_split(pass, step->halves);
        step->next_op++;
    }
    while (step->next_op < end) {
        int first = step->next_op;
        while (!pass_reduces(pass, &layers[step->next_op++])) continue;
        for (int half = 0; half < 2; half++)
            for (int i = first; i < step->next_op; i++) add_operation(&step->halves[half], &layers[i]);
        if (step->next_op == pass->program->op_count - 1) halves_join(step->halves);
    }
}

/* Adds the program's operations up to `end`, or up to the head. */
static void add_layers(StepPlanner *step, int end) {
    Pass *pass = &step->pass;
    const Program *program = pass->program;
    if (pass->batch->halves[0].row_count) add_layers_in_halves(step, MIN(end, program->op_count - 1));
    for (; step->next_op < MIN(end, program->op_count - 1); step->next_op++) {
        int i = step->next_op;
        if (i == 0)
            pass_embed(pass, 0, pass->residual);
        else
            add_operation(pass, &pass->plan->model.layers[i]);
        if (pass->plan->taps) pass_flush(pass);
        pass_tap(
            pass, pass->residual,
            (Tap){.op_index = i, .rows = pass->count, .width = program->hidden, .stride = program->hidden});
    }
}

/* The state is the pass's residual stream after `final_norm`, which is that of the head that last read it.
 * The ranks all-reduce the embeddings, and then each computes the whole GEMM. */
static void add_eh_proj(Pass *pass, const GpuLayer *layer, Norm final_norm) {
    Planner *planner = pass->planner;
    int hidden = pass->program->hidden;
    View embedded = planner_buffer(planner, BUFFER_EMBEDDED, pass->count, hidden);
    pass_embed(pass, 1, embedded);
    View input = planner_buffer(planner, BUFFER_EH_PROJ_IN, pass->count, 2 * (size_t)hidden);
    Task *task = planner_add(planner, TASK_EH_PROJ_INPUT,
                             (Launch){.grid = {.x = pass->count, .y = 2}, .threads = 1024});
    task->eh_proj_input = (EhProjInput){.embedded = task_reads(task, embedded, embedded.elements),
                                        .states = task_reads(task, pass->residual, embedded.elements),
                                        .count = pass->count,
                                        .hidden = hidden,
                                        .embed_norm = layer->eh_proj.embed_norm,
                                        .final_norm = final_norm,
                                        .state_norm = layer->norm,
                                        .out = task_writes(task, input, input.elements)};
    plan_gemm(planner, (GemmOp){.matrix = &layer->eh_proj.matrix,
                                .input = {.x = input, .rows = pass->count},
                                .y = pass->residual,
                                .epilogue = EPILOGUE_F32});
}

/* A pass of each drafter's last accepted row. */
static Pass keep_last_rows(Pass *all, View last_rows) {
    pass_flush(all);
    Pass few = pass_start(all->planner, all->plan, all->batch, &all->batch->further, BUFFER_DRAFT_RESIDUAL);
    Task *task = planner_add(all->planner, TASK_GATHER_ROWS,
                             (Launch){.grid.x = few.count, .threads = GATHER_ROW_THREADS});
    task->gather_rows = (GatherRows){.x = task_reads(task, all->residual, all->residual.elements),
                                     .row_bytes = all->program->hidden * (int)sizeof(float),
                                     .rows = task_reads(task, last_rows, few.count),
                                     .out = task_writes(task, few.residual, few.residual.elements)};
    return few;
}

/* Every row fills the MTP layer's KV cache. Chunks of prompts need not attend, unless a draft starts from
 * one. Their rows of the residual stream then mean nothing, and are not read again. */
static void add_first_mtp_attention(Pass *all, const GpuLayer *attention) {
    const GpuBatch *batch = all->batch;
    BatchRows rows = batch->step;
    if (!batch->chunk_samples) {
        rows.lists[TILES_PREFILL].count = 0;
        rows.entry_count = 0;
    }
    all->rows = &rows;
    all->only_stores = !batch->class.mtp_drafts;
    add_operation(all, attention);
    all->rows = &batch->step;
}

/* Only the rows that drafts start from go on to the layer's experts. */
static void add_mtp_drafts(Pass *all, View last_rows) {
    const GpuLayer *main_head = &all->plan->model.layers[all->program->op_count - 1];
    const GpuLayer *eh_proj = main_head + 1;
    const GpuLayer *attention = eh_proj + 1;
    const GpuLayer *experts = attention + 1;
    const GpuLayer *head = &all->plan->draft_heads[all->batch->class.head_cut];
    add_eh_proj(all, eh_proj, main_head->norm);
    add_first_mtp_attention(all, attention);
    if (!all->batch->class.mtp_drafts) return;

    Pass few = keep_last_rows(all, last_rows);
    for (int i = 0; i < all->batch->class.mtp_drafts; i++) {
        if (i > 0) {
            add_eh_proj(&few, eh_proj, head->norm);
            add_operation(&few, attention);
        }
        add_operation(&few, experts);
        pass_flush(&few);
        plan_sample_drafts(&few, head, i);
    }
}

static void add_drafts(Pass *pass) {
    bool any = pass->batch->further.row_count > 0;
    pass_enter(pass, PART_DRAFT);
    View last_rows = any ? plan_accept_drafts(pass) : (View){0};
    plan_delta_replay(pass, last_rows);
    if (pass->program->draft_op_count) add_mtp_drafts(pass, last_rows);
    if (any) plan_look_up_drafts(pass);
}

/* False if the step has no rows, and so no tasks. */
static bool start_step(StepPlanner *step, GpuPlan *plan, const GpuBatch *batch, TaskList *list) {
    *step = (StepPlanner){.plan = plan, .planner = planner_start(&plan->gpu, &plan->scratch, list)};
    if (!batch->step.row_count) return false;
    step->planner.fp8_codes = batch->class.long_prompt ? plan->sizes.limits.fp8.codes : 0;
    step->pass = pass_start(&step->planner, plan, batch, &batch->step, BUFFER_RESIDUAL);
    pass_enter(&step->pass, PART_EMBED);
    plan_first_stream(&step->pass);
    if (batch->verifying_rows) add_lengths(&step->pass);
    return true;
}

void plan_first_layers(StepPlanner *step, GpuPlan *plan, const GpuBatch *batch, TaskList *list) {
    enum { FIRST_OPS = 1 + 2 * 4 }; /* the embedding and four layers */
    if (!start_step(step, plan, batch, list)) return;
    add_layers(step, FIRST_OPS);
    schedule_tasks(list, &plan->gpu, &plan->workspaces);
}

void plan_rest_of_step(StepPlanner *step) {
    Pass *pass = &step->pass;
    TaskList *list = step->planner.list;
    if (!pass->batch) return;
    add_layers(step, pass->program->op_count);
    step->planner.fp8_codes = 0;
    pass_flush(pass);
    list->first_sampling = list->count;
    plan_sampling(pass, &step->plan->model.layers[pass->program->op_count - 1]);
    if (step->plan->sizes.limits.drafts) add_drafts(pass);
    planner_finish(&step->planner, &step->plan->workspaces);
}

void plan_step(GpuPlan *plan, const GpuBatch *batch, TaskList *list) {
    StepPlanner step;
    if (start_step(&step, plan, batch, list)) plan_rest_of_step(&step);
}
