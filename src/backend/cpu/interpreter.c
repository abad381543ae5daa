#include "backend/cpu/interpreter.h"

#include "backend/cpu/drafts.h"
#include "base/machine.h"
#include "base/memory.h"

#define USUAL_CACHE_BYTES ((size_t)4 << 30)

struct Interpreter {
    Context context;
    Layers layers;
    Region scratch;

    /* For each row of a step. */
    Row *rows;
    float *x, *normed, *streams;
    ScoredRow *scored;
    TokenLogprob *scores;
    TopLogprob *top;
    Drafts *drafts; /* for each entry */
};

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
    interpreter->streams = take(memory, &used, rows * streams_width(context->program) * sizeof(float));
    interpreter->rows = take(memory, &used, rows * sizeof(Row));
    interpreter->scored = take(memory, &used, rows * sizeof(ScoredRow));
    interpreter->scores = take(memory, &used, rows * sizeof(TokenLogprob));
    interpreter->top = take(memory, &used, rows * limits->max_top * sizeof(TopLogprob));
    interpreter->drafts = take(memory, &used, limits->drafts ? limits->max_slots * sizeof(Drafts) : 0);
    return used;
}

/* The prefix cache fills in time whatever it is given, so the default leaves most of a large machine alone.
 * It grows past the usual size only to hold one sequence of full length. */
static size_t default_cache_bytes(const Program *program, const Plan *plan, size_t spare_bytes) {
    size_t sequence_bytes = plan->page_bytes * program->cache_groups * (plan_table_pages(plan) + 1);
    size_t snapshot_bytes = plan->page_bytes * plan->snapshot_pages * plan_max_state_copies(plan);
    return MAX(MIN(USUAL_CACHE_BYTES + snapshot_bytes, spare_bytes / 2),
               MIN(sequence_bytes + snapshot_bytes, spare_bytes / 10 * 9));
}

static size_t token_bytes(const Context *context) {
    return cache_token_bytes(context->program, context->limits.cache_type, context->kernels->value_bytes);
}

/* Only the ratio of the two rates matters. It was fitted on two cores of an AMD EPYC. */
static StepTime step_time(const Context *context) {
    DeviceSpeed speed = {.bytes_per_second = 60e9,
                         .multiply_adds_per_second = context->kernels->wide_vectors ? 240e9 : 120e9,
                         .fp32_multiply_adds_per_second = 40e9,
                         .link_bytes_per_second = 1e9,
                         .cache_value_bytes = (int)cache_value_bytes(context)};
    StepTime time = step_time_of(context->program, &speed);
    time.skips_missing = true;
    return time;
}

static bool plan_memory(Interpreter *interpreter, const Limits *limits, Plan *plan, Error *error) {
    enum { MOST_PAGES = 1 << 18 }; /* of a default cache: the engine keeps a record for each */
    const Context *context = &interpreter->context;
    const Program *program = context->program;
    *plan = (Plan){.limits = *limits,
                   .page_tokens = PAGE_TOKENS * share_ranks(program->cache_share),
                   .time = step_time(context)};
    plan->page_bytes = token_bytes(context) * PAGE_TOKENS * program->cache_layers;
    plan->weight_bytes = layers_plan(&interpreter->layers, &interpreter->context);
    plan->scratch_bytes = lay_out_scratch(interpreter, limits, NULL);
    plan->state_bytes = slots_state_bytes(&context->slots, program, limits);
    if (program->state_values)
        plan->snapshot_pages = (int)CEIL_DIV(program->state_values * sizeof(float), plan->page_bytes);

    size_t sharers = context->reducer ? context->reducer->peers->place.local_ranks : MAX(program->ranks, 1);
    size_t free_bytes = machine_free_bytes("") / sharers,
           fixed_bytes = plan->weight_bytes + plan->scratch_bytes;
    if (fixed_bytes > free_bytes)
        return error_set(
            error,
            "the model needs %.2f GiB of memory for weights and %.2f GiB for scratch, but %.2f GiB "
            "is free; free some, or use a smaller or more tightly quantized checkpoint",
            gibibytes(plan->weight_bytes), gibibytes(plan->scratch_bytes), gibibytes(free_bytes));
    if (plan->state_bytes > free_bytes - fixed_bytes)
        return error_set(error,
                         "the recurrent state of %d sequences needs %.2f GiB of memory, but only %.2f GiB is "
                         "free beside the model; lower --max-num-seqs",
                         limits->max_slots, gibibytes(plan->state_bytes),
                         gibibytes(free_bytes - fixed_bytes));
    size_t spare_bytes = free_bytes - fixed_bytes - plan->state_bytes, page_bytes = MAX(plan->page_bytes, 1);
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

static Interpreter *interpreter_new(const Program *program, const Limits *limits, const Kernels *kernels,
                                    Pool *pool, Reducer *reducer) {
    Interpreter *interpreter = xcalloc(1, sizeof *interpreter);
    interpreter->context = (Context){.program = program,
                                     .kernels = kernels,
                                     .pool = pool,
                                     .reducer = reducer,
                                     .limits = *limits,
                                     .pass_rows = MIN(PASS_ROWS, limits->max_rows)};
    return interpreter;
}

bool interpreter_plan(const Program *program, const Limits *limits, const Kernels *kernels, Pool *pool,
                      Plan *plan, Error *error) {
    Interpreter *interpreter = interpreter_new(program, limits, kernels, pool, NULL);
    bool ok = plan_memory(interpreter, limits, plan, error);
    interpreter_close(interpreter);
    return ok;
}

Interpreter *interpreter_open(const Program *program, const Limits *limits, const Kernels *kernels,
                              Pool *pool, Reducer *reducer, Plan *plan, Error *error) {
    Interpreter *interpreter = interpreter_new(program, limits, kernels, pool, reducer);
    Context *context = &interpreter->context;
    if (!plan_memory(interpreter, limits, plan, error) ||
        !slots_open(&context->slots, program, plan, error) ||
        !region_open(&interpreter->scratch, plan->scratch_bytes, false, "scratch memory", error) ||
        !weights_pack(&context->weights, pool, error)) {
        interpreter_close(interpreter);
        return NULL;
    }
    lay_out_scratch(interpreter, limits, interpreter->scratch.data);
    layers_load(&interpreter->layers, context);
    return interpreter;
}

void interpreter_close(Interpreter *interpreter) {
    if (!interpreter) return;
    layers_close(&interpreter->layers);
    weights_close(&interpreter->context.weights);
    slots_close(&interpreter->context.slots);
    region_close(&interpreter->scratch);
    free(interpreter);
}

uint8_t *interpreter_page(const Interpreter *interpreter, int page) {
    const Slots *slots = &interpreter->context.slots;
    return slots->pages.data + page * slots->plan.page_bytes;
}

static void check_entry(const Limits *limits, const Step *step, const Entry *entry, int rows_before) {
    CHECK(entry->slot >= 0 && entry->slot < limits->max_slots);
    CHECK(entry->rows > 0 && entry->rows <= limits->max_rows - rows_before);
    CHECK(entry->position >= 0 && entry->position + entry->rows <= limits_positions(limits));
    CHECK(entry->samples <= entry->scored && entry->scored <= entry->rows);
    CHECK(entry->top <= limits->max_top && entry->mask < step->mask_count);
}

/* A verifying entry at its true position, and without the rows that have no draft. */
static Entry trim_verifying(const Slots *slots, Entry entry) {
    const Slot *slot = &slots->slots[entry.slot];
    CHECK(entry.rows <= slots->plan.limits.drafts + 1 && entry.position >= slot->length - 1);
    entry.position = slot->length - 1;
    while (slot->history[entry.position + entry.rows - 1] == NO_DRAFT) entry.rows--;
    entry.scored = entry.rows;
    return entry;
}

typedef struct {
    int rows, scored_rows, scores;
} Counts;

static Counts list_rows(Interpreter *interpreter, const Step *step, const uint32_t *masks) {
    const Context *context = &interpreter->context;
    size_t words = mask_words(context->program->vocab);
    Counts counts = {0};
    for (int i = 0; i < step->entry_count; i++) {
        bool verifies = i < step->verifying_count;
        check_entry(&context->limits, step, &step->entries[i], counts.rows);
        Entry entry = verifies ? trim_verifying(&context->slots, step->entries[i]) : step->entries[i];
        context->slots.slots[entry.slot].position = entry.position;
        context->slots.slots[entry.slot].verifies = verifies && entry.rows > 1;
        for (int r = 0; r < entry.rows; r++, counts.rows++) {
            interpreter->rows[counts.rows] = (Row){entry.slot, entry.position + r};
            if (r < entry.rows - entry.scored) continue;
            interpreter->scored[counts.scored_rows++] = (ScoredRow){
                .row = counts.rows,
                .score = counts.scores + r - (entry.rows - entry.scored),
                .samples = verifies || (entry.samples && r == entry.rows - 1),
                .top = entry.top,
                .mask = entry.mask >= 0 ? masks + (entry.mask + (verifies ? r : 0)) * words : NULL};
        }
        counts.scores += step->entries[i].scored;
    }
    return counts;
}

static void append_accepted(Slot *slot, TokenLogprob *scores, int rows) {
    bool accepted = true;
    for (int r = 0; r < rows; r++) {
        if (!accepted) {
            scores[r] = (TokenLogprob){.token = REJECTED};
            continue;
        }
        accepted = slot->history[slot->length] == scores[r].token;
        slot->history[slot->length++] = scores[r].token == NOT_FINITE ? 0 : scores[r].token;
    }
}

static void force_drafts(const Limits *limits, const Slot *slot, TokenLogprob *scores, int rows) {
    const int32_t *drafts = slot->history + slot->length;
    for (int r = 0; limits->draft_rules.forces && r < MIN(rows, limits->drafts); r++)
        scores[r].token = forced_token(&limits->draft_rules, r, slot->sampling.seed, slot->length + r,
                                       scores[r].token, drafts[r]);
}

static void append_tokens(Interpreter *interpreter, const Step *step) {
    TokenLogprob *scores = interpreter->scores;
    for (int i = 0; i < step->entry_count; scores += step->entries[i++].scored) {
        const Entry *entry = &step->entries[i];
        Slot *slot = &interpreter->context.slots.slots[entry->slot];
        slot->mtp_drafts = entry->samples ? entry->mtp_drafts : 0;
        if (i < step->verifying_count) {
            force_drafts(&interpreter->context.limits, slot, scores, entry->rows);
            append_accepted(slot, scores, entry->rows);
            if (slot->verifies) layers_accept(&interpreter->context, &interpreter->layers, slot);
        } else if (entry->samples) {
            slot->length = entry->position + entry->rows;
            append_accepted(slot, scores + entry->scored - 1, 1);
        }
    }
}

static void make_drafts(Interpreter *interpreter, const Step *step, Pass all, TapFunction *tap,
                        void *tap_context) {
    const Context *context = &interpreter->context;
    const Limits *limits = &context->limits;
    if (context->program->draft_op_count)
        drafts_predict(context, &interpreter->layers, all, interpreter->rows, step->head_cut, tap,
                       tap_context);
    for (int i = 0; i < step->entry_count; i++)
        if (step->entries[i].samples)
            interpreter->drafts[i] = drafts_look_up(&context->slots.slots[step->entries[i].slot], limits);
}

StepResult interpreter_run(Interpreter *interpreter, const Step *step, const uint32_t *masks,
                           TapFunction *tap, void *tap_context) {
    Context *context = &interpreter->context;
    const Layer *layers = interpreter->layers.all, *head = interpreter->layers.head;
    slots_update(&context->slots, step);
    Counts counts = list_rows(interpreter, step, masks);
    Pass all = {interpreter->rows,   counts.rows,          interpreter->x,
                interpreter->normed, interpreter->streams, .only_stores = false};
    context->fp8_rows = context->limits.fp8.codes && step_suits_fp8_inputs(step) ? counts.rows : 0;
    for (int i = 0; layers + i < head && all.count > 0; i++) {
        layer_run(context, &layers[i], &all);
        if (tap) tap(tap_context, i, all.x, all.count);
    }
    context->fp8_rows = 0;
    head_run(context, &head->head, &head->op->norm, &all, interpreter->scored, counts.scored_rows,
             interpreter->scores, interpreter->top);
    append_tokens(interpreter, step);
    if (context->limits.drafts) make_drafts(interpreter, step, all, tap, tap_context);
    return (StepResult){.scores = interpreter->scores,
                        .top = interpreter->top,
                        .score_count = counts.scores,
                        .drafts = interpreter->drafts};
}
