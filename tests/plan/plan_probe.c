/* Plans steps for a card that need not be there. It takes the flags of `nibble serve --dry-run`, and one
 * order on standard input:
 *
 *   check N        holds every graph's step, and N random ones, against hazards.h; prints the number of tasks
 *   chunks N       the same for a lone chunk of each size up to N, at both ends of the context
 *   decode N       prints the tasks of a step in which N sequences decode, one on a line
 *   prefill N      the same for a prompt of N tokens
 *   plant FAULT    checks decoding steps after breaking their `triggers`, `streams`, `scratch` or `pointers`
 */
#include <stdio.h>
#include <string.h>

#include "backend/cuda/plan/graph_classes.h"
#include "backend/cuda/plan/step_tasks.h"
#include "cli/commands.h"
#include "cli/runtime/runtime.h"
#include "plan/hazards.h"

typedef struct {
    GpuPlan plan;
    TaskList list;
    uint8_t *bytes;
    Entry *entries;
    size_t checked;
    uint64_t key;
} Probe;

/* As the back end plans a step without a graph. What it has launched must not change. */
static void plan_in_two_calls(Probe *probe, const GpuBatch *batch) {
    StepPlanner planner;
    plan_first_layers(&planner, &probe->plan, batch, &probe->list);
    size_t bytes = probe->list.count * sizeof(Task);
    void *launched = memcpy(xmalloc(bytes), probe->list.tasks, bytes);
    plan_rest_of_step(&planner);
    CHECK(memcmp(launched, probe->list.tasks, bytes) == 0);
    free(launched);
}

static bool check_step(Probe *probe, const Step *step, StepClass class, bool graph, Error *error) {
    GpuBatch batch = batch_write(&probe->plan.batch, step, class, probe->bytes);
    CHECK(batch.bytes <= batch_max_bytes(&probe->plan.batch));
    if (graph)
        plan_step(&probe->plan, &batch, &probe->list);
    else
        plan_in_two_calls(probe, &batch);
    probe->checked += probe->list.count;
    return check_tasks(&probe->plan, &probe->list, error) ||
           error_wrap(error, "a step of %d rows in %d entries", batch.step.row_count, class.entries);
}

static int below(Probe *probe, int end) { return (int)(mix64(probe->key++) % end); }

/* From 0 to `most`, and as often below 10 as above 100. */
static int any_size(Probe *probe, int most) {
    int bits = below(probe, 33 - __builtin_clz(most | 1));
    int size = below(probe, 1 << bits);
    return MIN(most, size);
}

static int any_depth(Probe *probe, int most) {
    return probe->plan.sizes.limits.varies_depth ? any_size(probe, most) : most;
}

static int any_mtp_drafts(Probe *probe) {
    return gpu_plan_has_mtp(&probe->plan) ? any_depth(probe, probe->plan.sizes.limits.drafts) : 0;
}

static int any_head_cut(Probe *probe) {
    return probe->plan.model.program->ranks == 1 ? below(probe, HEAD_CUTS) : 0;
}

static LogitSharing any_sharing(Probe *probe) {
    LogitSharing sharing = below(probe, SHARINGS);
    return MAX(sharing, least_sharing(probe->plan.model.program));
}

/* In the order that step.h gives: verifying entries from the deepest on, those of one row, and longer ones.
 */
static Step random_step(Probe *probe) {
    const Limits *limits = &probe->plan.sizes.limits;
    Step step = {.entries = probe->entries,
                 .verifying_count = limits->drafts ? any_size(probe, limits->max_slots) : 0};
    step.head_cut = any_head_cut(probe);
    int single_end = step.verifying_count + any_size(probe, limits->max_slots - step.verifying_count);
    int end = single_end + any_size(probe, MIN(limits->max_slots - single_end, 8));
    int depth = any_depth(probe, limits->drafts), mtp_drafts = any_mtp_drafts(probe);
    int spare_rows = limits_decode_rows(limits) - step.verifying_count;
    for (int left = limits->max_rows; step.entry_count < end && left > 0; step.entry_count++) {
        bool verifies = step.entry_count < step.verifying_count;
        depth = MIN(depth, spare_rows);
        int rows = verifies ? depth + 1 : 1;
        spare_rows -= rows - 1;
        if (!below(probe, 4)) depth = any_depth(probe, depth);
        if (step.entry_count >= single_end) rows = 2 + any_size(probe, left);
        rows = MIN(rows, MIN(left, limits->max_len));
        int samples = verifies || below(probe, 4);
        probe->entries[step.entry_count] = (Entry){.slot = step.entry_count,
                                                   .position = any_size(probe, limits->max_len - rows),
                                                   .rows = rows,
                                                   .scored = verifies || !below(probe, 4) ? rows : samples,
                                                   .samples = samples,
                                                   .mask = -1,
                                                   .mtp_drafts = mtp_drafts};
        left -= rows;
    }
    return step;
}

/* False if the step has no graph. */
static bool find_graph_class(const Probe *probe, const Step *step, StepClass *class) {
    const Limits *limits = &probe->plan.sizes.limits;
    *class = (StepClass){.sharing = SHARE_WHOLE_ROWS};
    while (next_graph_class(limits, gpu_plan_has_mtp(&probe->plan), class))
        if (graph_class_holds(limits, *class, step)) return true;
    return false;
}

/* The layers' graph also serves steps whose drafts from the MTP layer are not those of its class. */
static bool check_other_sampling(Probe *probe, const Step *step, StepClass class, const TaskList *captured,
                                 Error *error) {
    class.mtp_drafts = any_mtp_drafts(probe);
    class.head_cut = any_head_cut(probe);
    class.screened = gpu_plan_may_screen(&probe->plan, class) && below(probe, 2);
    if (!check_step(probe, step, class, true, error)) return false;
    bool same = probe->list.first_sampling == captured->first_sampling;
    for (size_t i = 0; same && i < captured->first_sampling; i++) {
        const Task *own = &probe->list.tasks[i];
        const Task *theirs = &captured->tasks[i];
        same = own->kind == theirs->kind && own->stream == theirs->stream &&
               own->launch.pdl == theirs->launch.pdl &&
               memcmp(&own->launch.grid, &theirs->launch.grid, sizeof(Grid)) == 0 &&
               (own->kind != TASK_ADD_LENGTHS ||
                own->add_lengths.sample_rows == theirs->add_lengths.sample_rows);
    }
    return same ||
           error_set(error, "the layers of %d sequences depend on their MTP drafts", step->entry_count);
}

/* A graph is captured without a step, so whatever the lengths, a step of its class must get the same tasks.
 */
static bool check_graph_serves(Probe *probe, Error *error) {
    const Limits *limits = &probe->plan.sizes.limits;
    Step step = {.entries = probe->entries, .entry_count = 1 + any_size(probe, limits->max_slots - 1)};
    int rows = 1 + limits->drafts;
    if (limits->varies_depth)
        rows = step.entry_count <= GRAPH_DRAFTING_ENTRIES ? 1 + below(probe, GRAPH_DEPTH + 1) : 1;
    step.verifying_count = limits->drafts ? step.entry_count : 0;
    for (int i = 0; i < step.entry_count; i++)
        probe->entries[i] = (Entry){.slot = i,
                                    .position = any_size(probe, limits->max_len - rows),
                                    .rows = rows,
                                    .scored = rows,
                                    .samples = 1,
                                    .mask = -1};
    StepClass class;
    if (!find_graph_class(probe, &step, &class))
        return error_set(error, "%d sequences of %d rows have no graph", step.entry_count, rows);
    TaskList captured = {0};
    GpuBatch batch = batch_write(&probe->plan.batch, &(Step){0}, class, probe->bytes);
    plan_step(&probe->plan, &batch, &captured);
    bool ok = check_step(probe, &step, class, true, error);
    for (size_t i = 0; ok && i < probe->list.count; i++) {
        const Task *own = &probe->list.tasks[i];
        const Task *theirs = &captured.tasks[i];
        bool attends = own->reads & BUFFER_BIT(BUFFER_KV_CACHE) || own->kind == TASK_MERGE_SPLITS;
        ok = (i < captured.count && memcmp(&own->launch.grid, &theirs->launch.grid, sizeof(Grid)) == 0 &&
              (!attends || own->paged_attention.work == theirs->paged_attention.work)) ||
             error_set(error, "task %zu of %d sequences differs from their graph's", i, step.entry_count);
    }
    ok = ok && check_other_sampling(probe, &step, class, &captured, error);
    free(captured.tasks);
    return ok;
}

static bool check_steps(Probe *probe, int count, Error *error) {
    const Limits *limits = &probe->plan.sizes.limits;
    StepClass class = {0};
    while (next_graph_class(limits, gpu_plan_has_mtp(&probe->plan), &class)) {
        class.sharing = any_sharing(probe);
        class.screened = gpu_plan_may_screen(&probe->plan, class) && below(probe, 2);
        if (!check_step(probe, &(Step){0}, class, true, error)) return false;
    }
    if (class.entries != limits->max_slots)
        return error_set(error, "graphs end at %d sequences", class.entries);
    for (int i = 0; i < count; i++) {
        Step step = random_step(probe);
        class = step_class_of(&step);
        class.sharing = any_sharing(probe);
        class.screened = gpu_plan_may_screen(&probe->plan, class) && below(probe, 2);
        if (!check_step(probe, &step, class, false, error)) return false;
        if (i % 8 == 0 && !check_graph_serves(probe, error)) return false;
    }
    printf("%zu\n", probe->checked);
    return true;
}

static bool check_chunks(Probe *probe, int most, Error *error) {
    const Limits *limits = &probe->plan.sizes.limits;
    Step step = {.entries = probe->entries, .entry_count = 1};
    for (int i = 0; i < 2 * MIN(most, MIN(limits->max_rows, limits->max_len)); i++) {
        int rows = 1 + i / 2;
        probe->entries[0] = (Entry){.position = i % 2 * (limits->max_len - rows),
                                    .rows = rows,
                                    .scored = 1,
                                    .samples = 1,
                                    .mask = -1};
        StepClass class = step_class_of(&step);
        class.sharing = any_sharing(probe);
        if (!check_step(probe, &step, class, false, error)) return false;
    }
    printf("%zu\n", probe->checked);
    return true;
}

/* At a context of 1,024. */
static bool plan_decoding(Probe *probe, int streams, Error *error) {
    const Limits *limits = &probe->plan.sizes.limits;
    Step step = {
        .entries = probe->entries, .entry_count = streams, .verifying_count = limits->drafts ? streams : 0};
    int rows = limits->varies_depth ? 1 : limits->drafts + 1;
    for (int i = 0; i < streams; i++)
        probe->entries[i] =
            (Entry){.slot = i, .position = 1024, .rows = rows, .scored = rows, .samples = 1, .mask = -1};
    StepClass class;
    CHECK(find_graph_class(probe, &step, &class));
    class.screened = gpu_plan_may_screen(&probe->plan, class);
    return check_step(probe, &step, class, true, error);
}

static bool plan_prefill(Probe *probe, int rows, Error *error) {
    probe->entries[0] = (Entry){.rows = rows, .scored = 1, .samples = 1, .mask = -1};
    StepClass class = {.entries = 1, .sharing = SHARE_WHOLE_ROWS};
    return check_step(probe, &(Step){.entries = probe->entries, .entry_count = 1}, class, false, error);
}

static void print_tasks(const TaskList *list) {
    for (Task *task = list->tasks; task < list->tasks + list->count; task++) {
        const Launch *launch = &task->launch;
        Gemm *gemms[2];
        bool late = task_gemms(task, gemms) && gemms[0]->late_trigger;
        printf("%s %d %d %d %s%s\n", task_name(task->kind), launch->grid.x * launch->grid.y * launch->grid.z,
               launch->threads, launch->shared_bytes, task->stream == SIDE_STREAM ? "side" : "main",
               late ? " late" : "");
    }
}

static bool check_with_fault(Probe *probe, const char *fault, Error *error) {
    bool few = strcmp(fault, "triggers") == 0;
    if (!plan_decoding(probe, few ? 1 : 16, error)) return false;
    ScratchLayout *scratch = &probe->plan.scratch;
    if (strcmp(fault, "scratch") == 0)
        scratch->addresses[BUFFER_SUMMARIES] = scratch->addresses[BUFFER_LOGITS];
    for (Task *task = probe->list.tasks; task < probe->list.tasks + probe->list.count; task++) {
        Gemm *gemms[2];
        if (strcmp(fault, "scratch") == 0 && task->kind == TASK_SUMMARIZE_LOGITS)
            task->summarize_logits = (Sampler){0};
        if (few && task_gemms(task, gemms)) gemms[0]->late_trigger = false;
        if (strcmp(fault, "streams") == 0 && task->kind == TASK_TOP_K)
            task->reads |= BUFFER_BIT(BUFFER_MLP_ACTIVATIONS);
        if (strcmp(fault, "pointers") == 0 && task->kind == TASK_TOP_K) task->reads = 0;
    }
    return check_tasks(&probe->plan, &probe->list, error);
}

static bool obey(Probe *probe, Error *error) {
    char order[16], argument[16];
    if (scanf("%15s %15s", order, argument) != 2) return error_set(error, "no order was given");
    int number = (int)strtol(argument, NULL, 10);
    if (strcmp(order, "check") == 0) return check_steps(probe, number, error);
    if (strcmp(order, "chunks") == 0) return check_chunks(probe, number, error);
    if (strcmp(order, "plant") == 0) return check_with_fault(probe, argument, error);
    if (!(strcmp(order, "decode") == 0 ? plan_decoding : plan_prefill)(probe, number, error)) return false;
    print_tasks(&probe->list);
    return true;
}

static size_t scratch_offset(const ScratchLayout *scratch) {
    uintptr_t start =
        (uintptr_t)scratch->addresses[FIRST_SCRATCH_BUFFER] - scratch->offsets[FIRST_SCRATCH_BUFFER];
    return start - (uintptr_t)allocator_take(&(Allocator){0}, 0);
}

/* Plans twice, as loading does. */
static bool probe_model(Runtime *runtime, Error *error) {
    const Limits *limits = &runtime->plan.limits;
    GpuPlanOptions options = {
        .program = model_program(runtime->model), .gpu = &runtime->device.card, .limits = limits};
    ScratchLayout scratch;
    if (!gpu_plan_sizes(&options, &(Plan){0}, &scratch, error)) return false;
    options.scratch = &scratch;
    Probe probe = {.entries = xcalloc(limits->max_slots, sizeof(Entry))};
    uintptr_t block = (uintptr_t)0x7E57 << 48;
    /* Scratch starts a GiB into an address's low word, so that a count and its padding do not look like one.
     */
    block += (1 << 30) - scratch_offset(&scratch);
    bool ok = gpu_plan_open(&probe.plan, &options, (void *)block, error);
    if (ok) probe.bytes = xmalloc(batch_max_bytes(&probe.plan.batch));
    ok = ok && obey(&probe, error);
    gpu_plan_close(&probe.plan);
    free(probe.list.tasks);
    free(probe.bytes);
    free(probe.entries);
    return ok;
}

int main(int argc, char **argv) {
    Error error;
    Runtime runtime = {0};
    Flags *flags = flags_parse(COMMAND_SERVE, argc - 1, (const char *const *)argv + 1, &error);
    bool ok = flags && runtime_open_model(&runtime, flags, &error) &&
              device_open_for_planning(&runtime.device, flags, (size_t)flags_int(flags, "dry-run"),
                                       runtime.place, &error);
    /* Whether the model fits does not matter to its tasks. */
    ok = ok && (runtime_plan(&runtime, &error) || runtime.plan.page_bytes) && probe_model(&runtime, &error);
    if (!ok) fprintf(stderr, "%s\n", error.message);
    runtime_close(&runtime, NULL);
    flags_free(flags);
    return !ok;
}
