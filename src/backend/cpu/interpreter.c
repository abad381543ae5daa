#include "backend/cpu/interpreter.h"

#include "backend/cpu/ops.h"
#include "backend/cpu/product.h"
#include "backend/cpu/vector.h"
#include "base/machine.h"
#include "base/memory.h"

#define USUAL_CACHE_BYTES ((size_t)4 << 30)

typedef union {
    const Packed *embed;
    GqaLayer gqa;
    MlaLayer mla;
    MlpLayer mlp;
    MoeLayer moe;
    HeadLayer head;
} Layer;

struct Interpreter {
    Context context;
    Layer *layers; /* [op_count] */
    Region scratch;

    /* For each row of a step. */
    Row *rows;
    float *x, *normed;
    ScoredRow *scored;
    Score *scores;
    Alternative *top;
};

/* Returns the bytes of the weights. */
static size_t plan_layers(Interpreter *interpreter) {
    Context *context = &interpreter->context;
    const Program *program = context->program;
    size_t unpacked_bytes = 0;
    CHECK(program->ops[0].kind == OP_EMBED && program->ops[program->op_count - 1].kind == OP_HEAD);
    for (int i = 0; i < program->op_count; i++) {
        const Op *op = &program->ops[i];
        Layer *layer = &interpreter->layers[i];
        switch (op->kind) {
        case OP_EMBED: layer->embed = weights_add(&context->weights, op->embed); break;
        case OP_GQA: layer->gqa = gqa_plan(context, &op->gqa); break;
        case OP_MLA:
            layer->mla = mla_plan(context, &op->mla);
            unpacked_bytes += mla_key_bytes(context, &layer->mla);
            break;
        case OP_MLP: layer->mlp = mlp_plan(context, &op->mlp); break;
        case OP_MOE: layer->moe = moe_plan(context, &op->moe); break;
        case OP_HEAD: layer->head = head_plan(context, &op->head, interpreter->layers[0].embed); break;
        case OP_JOIN: break;
        }
    }
    products_plan(context);
    return context->weights.bytes + unpacked_bytes;
}

static void *take(uint8_t *memory, size_t *used, size_t bytes) {
    size_t at = *used;
    *used += ROUND_UP(bytes, 64);
    return memory ? memory + at : NULL;
}

/* Divides `memory` among the scratch buffers and returns their bytes. With NULL it only counts. */
static size_t lay_out_scratch(Interpreter *interpreter, const Limits *limits, uint8_t *memory) {
    Context *context = &interpreter->context;
    size_t used = 0, rows = limits->max_rows, row_bytes = sizeof(float) * context->program->hidden;
    context->worker_bytes = ROUND_UP(context->worker_bytes, 128);
    context->workers = take(memory, &used, pool_threads(context->pool) * context->worker_bytes);
    for (int i = 0; i < WORK_BUFFERS; i++) context->work[i] = take(memory, &used, context->work_bytes[i]);
    interpreter->x = take(memory, &used, rows * row_bytes);
    interpreter->normed = take(memory, &used, rows * row_bytes);
    interpreter->rows = take(memory, &used, rows * sizeof(Row));
    interpreter->scored = take(memory, &used, rows * sizeof(ScoredRow));
    interpreter->scores = take(memory, &used, rows * sizeof(Score));
    interpreter->top = take(memory, &used, rows * limits->max_top * sizeof(Alternative));
    return used;
}

/* The prefix cache fills in time whatever it is given, so the default leaves most of a large machine alone.
 * It grows past the usual size only to hold one sequence of full length. */
static size_t default_cache_bytes(const Program *program, const Plan *plan, size_t spare_bytes) {
    size_t sequence_bytes = plan->page_bytes * program->cache_groups * (plan_table_pages(plan) + 1);
    return MAX(MIN(USUAL_CACHE_BYTES, spare_bytes / 2), MIN(sequence_bytes, spare_bytes / 10 * 9));
}

static bool plan_memory(Interpreter *interpreter, const Limits *limits, Plan *plan, Error *error) {
    enum { MOST_PAGES = 1 << 18 }; /* of a default cache: the engine keeps a record for each */
    const Context *context = &interpreter->context;
    const Program *program = context->program;
    *plan = (Plan){.limits = *limits, .page_tokens = PAGE_TOKENS};
    plan->page_bytes =
        cache_value_bytes(context) * PAGE_TOKENS * program->cache_layers * program->cache_width;
    plan->weight_bytes = plan_layers(interpreter);
    plan->scratch_bytes = lay_out_scratch(interpreter, limits, NULL);

    size_t free_bytes = machine_free_bytes(""), fixed_bytes = plan->weight_bytes + plan->scratch_bytes;
    if (fixed_bytes > free_bytes)
        return error_set(
            error,
            "the model needs %.2f GiB of memory for weights and %.2f GiB for scratch, but %.2f GiB "
            "is free; free some, or use a smaller or more tightly quantized checkpoint",
            gibibytes(plan->weight_bytes), gibibytes(plan->scratch_bytes), gibibytes(free_bytes));
    size_t spare_bytes = free_bytes - fixed_bytes, page_bytes = MAX(plan->page_bytes, 1);
    if (limits->cache_bytes > spare_bytes)
        return error_set(
            error,
            "a cache of %.2f GiB was asked for, but only %.2f GiB of memory is free beside the model; "
            "lower --kv-cache-memory-bytes",
            gibibytes(limits->cache_bytes), gibibytes(spare_bytes));
    plan->page_count =
        (int)(limits->cache_bytes
                  ? MIN(limits->cache_bytes / page_bytes, INT32_MAX)
                  : MIN(default_cache_bytes(program, plan, spare_bytes) / page_bytes, MOST_PAGES));
    return true;
}

Interpreter *interpreter_open(const Program *program, const Limits *limits, const Kernels *kernels,
                              Pool *pool, Plan *plan, Error *error) {
    Interpreter *interpreter = xcalloc(1, sizeof *interpreter);
    Context *context = &interpreter->context;
    *context = (Context){.program = program,
                         .kernels = kernels,
                         .pool = pool,
                         .pass_rows = MIN(PASS_ROWS, limits->max_rows),
                         .fp8_cache = limits->fp8_cache};
    interpreter->layers = xcalloc(program->op_count, sizeof(Layer));
    if (!plan_memory(interpreter, limits, plan, error) ||
        !slots_open(&context->slots, program, plan, error) ||
        !region_open(&interpreter->scratch, plan->scratch_bytes, false, "scratch memory", error) ||
        !weights_pack(&context->weights, pool, error)) {
        interpreter_close(interpreter);
        return NULL;
    }
    lay_out_scratch(interpreter, limits, interpreter->scratch.data);
    for (int i = 0; i < program->op_count; i++)
        if (program->ops[i].kind == OP_MLA) mla_load(context, &interpreter->layers[i].mla);
    return interpreter;
}

void interpreter_close(Interpreter *interpreter) {
    if (!interpreter) return;
    const Program *program = interpreter->context.program;
    for (int i = 0; i < program->op_count; i++) {
        if (program->ops[i].kind == OP_MLA) mla_close(&interpreter->layers[i].mla);
        if (program->ops[i].kind == OP_MOE) moe_close(&interpreter->layers[i].moe);
    }
    weights_close(&interpreter->context.weights);
    slots_close(&interpreter->context.slots);
    region_close(&interpreter->scratch);
    free(interpreter->layers);
    free(interpreter);
}

typedef struct {
    const Context *context;
    const Op *op;
    const Layer *layer;
    Pass pass;
} Job;

static void embed_row(void *argument, int r) {
    const Job *job = argument;
    const Program *program = job->context->program;
    Row row = job->pass.rows[r];
    int token = job->context->slots.slots[row.slot].history[row.position];
    CHECK(token >= 0 && token < program->vocab);
    packed_row(job->layer->embed, token, job->pass.x + (size_t)r * program->hidden);
}

static void norm_row(void *argument, int r) {
    const Job *job = argument;
    size_t hidden = job->context->program->hidden;
    norm_apply(&job->op->norm, job->pass.x + r * hidden, (int)hidden, job->pass.normed + r * hidden);
}

static void run_pass(Job *job) {
    const Context *context = job->context;
    const Pass *pass = &job->pass;
    for_each_row(context, pass->count, context->program->hidden,
                 job->op->kind == OP_EMBED ? embed_row : norm_row, job);
    switch (job->op->kind) {
    case OP_GQA: gqa_run(context, &job->layer->gqa, pass); break;
    case OP_MLA: mla_run(context, &job->layer->mla, pass); break;
    case OP_MLP: mlp_run(context, &job->layer->mlp, pass); break;
    case OP_MOE: moe_run(context, &job->layer->moe, pass); break;
    default: break;
    }
}

static void check_entry(const Limits *limits, const Step *step, const Entry *entry, int rows_before) {
    CHECK(entry->slot >= 0 && entry->slot < limits->max_slots);
    CHECK(entry->rows > 0 && entry->rows <= limits->max_rows - rows_before);
    CHECK(entry->position >= 0 && entry->position + entry->rows <= limits->max_len);
    CHECK(entry->samples <= entry->scored && entry->scored <= entry->rows);
    CHECK(entry->top <= limits->max_top && entry->mask < step->mask_count);
}

/* Returns the number of rows. */
static int list_rows(Interpreter *interpreter, const Step *step, const uint32_t *masks, int *scored_count) {
    const Context *context = &interpreter->context;
    size_t words = mask_words(context->program->vocab);
    int count = 0;
    for (const Entry *entry = step->entries; entry < step->entries + step->entry_count; entry++) {
        check_entry(&context->slots.plan.limits, step, entry, count);
        for (int r = 0; r < entry->rows; r++, count++) {
            interpreter->rows[count] = (Row){entry->slot, entry->position + r};
            if (r < entry->rows - entry->scored) continue;
            interpreter->scored[(*scored_count)++] =
                (ScoredRow){.row = count,
                            .samples = entry->samples && r == entry->rows - 1,
                            .top = entry->top,
                            .mask = entry->mask >= 0 ? masks + entry->mask * words : NULL};
        }
    }
    return count;
}

StepResult interpreter_run(Interpreter *interpreter, const Step *step, const uint32_t *masks,
                           TapFunction *tap, void *tap_context) {
    Context *context = &interpreter->context;
    const Program *program = context->program;
    StepResult result = {.scores = interpreter->scores, .top = interpreter->top};
    slots_update(&context->slots, step);
    int rows = list_rows(interpreter, step, masks, &result.score_count), head = program->op_count - 1;
    for (int i = 0; i < head && rows > 0; i++) {
        for (int first = 0; first < rows; first += PASS_ROWS) {
            size_t at = (size_t)first * program->hidden;
            Pass pass = {interpreter->rows + first, MIN(PASS_ROWS, rows - first), interpreter->x + at,
                         interpreter->normed + at};
            run_pass(&(Job){context, &program->ops[i], &interpreter->layers[i], pass});
        }
        if (tap) tap(tap_context, i, interpreter->x, rows);
    }
    Pass all = {interpreter->rows, rows, interpreter->x, interpreter->normed};
    head_run(context, &interpreter->layers[head].head, &program->ops[head].norm, &all, interpreter->scored,
             result.score_count, interpreter->scores, interpreter->top);
    return result;
}
