#include "backend/cuda/plan/report.h"

#include "backend/cuda/plan/step_tasks.h"

static bool holds(const GpuMatrix *placed, const MatrixUpload *upload) {
    return placed && (uintptr_t)upload->to.tiles - (uintptr_t)placed->tiled.tiles < placed->bytes;
}

/* A GEMM of experts reads only those of its own code. */
static bool reads_upload(Task *task, const MatrixUpload *upload) {
    Gemm *gemms[2];
    if (task_gemms(task, gemms) && gemms[0]->experts && gemms[0]->weights.code != upload->to.code)
        return false;
    return holds(task->matrices[0], upload) || holds(task->matrices[1], upload);
}

/* Whether the next GEMM on other weights multiplies its results by those of this one. */
static bool is_unfused_gate(Task *task, const Task *end) {
    Gemm *gemms[2];
    for (Task *next = task + 1; next < end; next++)
        if (next->matrices[0] != task->matrices[0] && task_gemms(next, gemms))
            return gemms[0]->epilogue == EPILOGUE_GATED;
    return false;
}

/* A matrix may lie in several places, and a tied one serves the embedding and the heads. */
static void report_kind(const GpuPlan *plan, const TaskList *list, const MatrixKind *kind, int size,
                        KindReport *report) {
    const Uploads *uploads = &plan->uploads;
    Task *end = list->tasks + list->count;
    Task *first = end;
    for (const MatrixUpload *upload = uploads->matrices; upload < uploads->matrices + uploads->matrix_count;
         upload++) {
        for (Task *task = list->tasks; upload->matrix == kind->first && task < first; task++) {
            if (!reads_upload(task, upload) || (task->kind == TASK_EMBED) != (kind->use == USE_LOOKUP))
                continue;
            if (task->kind == TASK_PERMUTE_COLUMNS)
                report->permutes = true;
            else
                first = task;
        }
    }
    if (first == end) return;
    report->kernels[size] = task_kernel_label(first);
    report->unfused_gate |= is_unfused_gate(first, end);
}

static int count_mixed_layers(const TaskList *list) {
    int count = 0;
    bool counted = false;
    for (const Task *task = list->tasks; task < list->tasks + list->count; task++) {
        if (task->kind == TASK_TOP_K) counted = false;
        if (counted || !task->matrices[0] || __builtin_popcount(task->matrices[0]->codes) == 1) continue;
        counted = true;
        count++;
    }
    return count;
}

/* From this position on, every indexer is in use. */
static int first_sparse_position(const Program *program) {
    int position = 0;
    for (const Op *op = program->ops; op < program->ops + program->op_count; op++) {
        const Indexer *indexer = op->kind == OP_MLA ? op->mla.indexer : NULL;
        if (indexer) position = MAX(position, (indexer->top_blocks + 1) * indexer->block_tokens);
    }
    return position;
}

bool gpu_report_make(GpuReport *report, const Program *program, const Gpu *gpu, Fp8Scope fp8, Error *error) {
    *report = (GpuReport){.inventory = inventory_take(program, gpu_can_fuse)};
    report->kinds = xcalloc(report->inventory.count, sizeof *report->kinds);
    if (!gpu) return true;

    int max_tokens = REPORT_TOKENS[REPORT_SIZES - 1];
    int position = first_sparse_position(program);
    Limits limits = {.max_len = position + max_tokens,
                     .max_slots = 1,
                     .max_rows = max_tokens,
                     .fp8 = fp8,
                     .drafts = program->draft_op_count > 0};
    GpuPlan plan;
    bool ok = gpu_plan_open(&plan, &(GpuPlanOptions){.program = program, .gpu = gpu, .limits = &limits}, NULL,
                            error);
    TaskList list = {0};
    uint8_t *bytes = ok ? xmalloc(batch_max_bytes(&plan.batch)) : NULL;
    for (int size = 0; ok && size < REPORT_SIZES; size++) {
        int tokens = REPORT_TOKENS[size];
        Entry entry = {.position = position, .rows = tokens, .scored = tokens, .samples = 1, .mask = -1};
        Step step = {.entries = &entry, .entry_count = 1};
        StepClass class = {.entries = 1,
                           .long_prompt = step_suits_fp8_inputs(&step),
                           .mtp_drafts = limits.drafts,
                           .sharing = SHARE_WHOLE_ROWS};
        GpuBatch batch = batch_write(&plan.batch, &step, class, bytes);
        plan_step(&plan, &batch, &list);
        for (size_t i = 0; i < report->inventory.count; i++)
            report_kind(&plan, &list, &report->inventory.kinds[i], size, &report->kinds[i]);
        report->mixed_layers = MAX(report->mixed_layers, count_mixed_layers(&list));
    }
    free(bytes);
    free(list.tasks);
    gpu_plan_close(&plan);
    return ok;
}

void gpu_report_free(GpuReport *report) {
    free(report->inventory.kinds);
    free(report->kinds);
    *report = (GpuReport){0};
}
