#include "backend/cpu/cpu_backend.h"

#include <stdio.h>

#include "backend/cpu/bandwidth.h"
#include "backend/cpu/interpreter.h"
#include "base/memory.h"

/* A submitted step, with room for the largest. */
typedef struct {
    Step step;
    Admission *admissions;
    PageUpdate *pages;
    Entry *entries;
    StateCopy *state_copies;
    int32_t *words;
    uint32_t *masks;
} Queued;

typedef struct {
    Backend backend;
    char device[64];
    const Kernels *kernels;
    Pool *pool;
    Reducer *reducer;
    Interpreter *interpreter;
    Plan plan;
    size_t mask_bytes;
    Queued queue[STEPS_IN_FLIGHT];
    int oldest, waiting;
    Queued *needs_masks;
} Cpu;

static bool connect_ranks(Backend *backend, Peers *peers, Link *link, Error *error) {
    Cpu *cpu = (Cpu *)backend;
    bool one_machine = peers->place.local_ranks == peers->place.ranks;
    cpu->reducer = (one_machine ? shared_reducer_open : gloo_reducer_open)(peers, link, error);
    return cpu->reducer != NULL;
}

static bool reduce(Backend *backend, float *values, int count, int repeats, Error *error) {
    (void)error;
    for (int i = 0; i < repeats; i++) reducer_sum(((Cpu *)backend)->reducer, values, count);
    return true;
}

static bool plan_only(Backend *backend, const Program *program, const Limits *limits, Plan *plan,
                      Error *error) {
    Cpu *cpu = (Cpu *)backend;
    return interpreter_plan(program, limits, cpu->kernels, cpu->pool, plan, error);
}

static bool load(Backend *backend, const Program *program, const Limits *limits, Plan *plan, Error *error) {
    Cpu *cpu = (Cpu *)backend;
    CHECK(!cpu->interpreter && (program->ranks > 1) == (cpu->reducer != NULL));
    cpu->interpreter = interpreter_open(program, limits, cpu->kernels, cpu->pool, cpu->reducer, plan, error);
    if (!cpu->interpreter) return false;
    cpu->plan = *plan;
    cpu->mask_bytes = mask_words(program->vocab) * sizeof(uint32_t);
    for (int i = 0; i < STEPS_IN_FLIGHT; i++)
        cpu->queue[i] = (Queued){.admissions = xcalloc(limits->max_slots, sizeof(Admission)),
                                 .pages = xcalloc(plan_max_page_updates(plan), sizeof(PageUpdate)),
                                 .entries = xcalloc(limits->max_slots, sizeof(Entry)),
                                 .state_copies = xcalloc(plan_max_state_copies(plan), sizeof(StateCopy)),
                                 .words = xcalloc(plan_max_words(plan), sizeof(int32_t)),
                                 .masks = xcalloc(limits_decode_rows(limits), cpu->mask_bytes)};
    return true;
}

static void *copy_records(void *to, const void *from, int count, int capacity, size_t size) {
    CHECK(count >= 0 && count <= capacity);
    return count > 0 ? memcpy(to, from, count * size) : to;
}

static void submit(Backend *backend, const Step *step) {
    Cpu *cpu = (Cpu *)backend;
    const Plan *plan = &cpu->plan;
    int slots = plan->limits.max_slots;
    CHECK(cpu->waiting < STEPS_IN_FLIGHT && !cpu->needs_masks);
    Queued *queued = &cpu->queue[(cpu->oldest + cpu->waiting++) % STEPS_IN_FLIGHT];
    Step *copy = &queued->step;
    *copy = *step;
    copy->admissions =
        copy_records(queued->admissions, step->admissions, step->admission_count, slots, sizeof(Admission));
    copy->pages = copy_records(queued->pages, step->pages, step->page_count, plan_max_page_updates(plan),
                               sizeof(PageUpdate));
    copy->entries = copy_records(queued->entries, step->entries, step->entry_count, slots, sizeof(Entry));
    copy->state_copies = copy_records(queued->state_copies, step->state_copies, step->state_copy_count,
                                      plan_max_state_copies(plan), sizeof(StateCopy));
    copy->words =
        copy_records(queued->words, step->words, step->word_count, plan_max_words(plan), sizeof(int32_t));
    if (step->mask_count > 0) cpu->needs_masks = queued;
}

static void supply_masks(Backend *backend, const uint32_t *masks) {
    Cpu *cpu = (Cpu *)backend;
    Queued *queued = cpu->needs_masks;
    CHECK(queued);
    copy_records(queued->masks, masks, queued->step.mask_count, limits_decode_rows(&cpu->plan.limits),
                 cpu->mask_bytes);
    cpu->needs_masks = NULL;
}

static bool wait_for_step(Backend *backend, StepResult *result, Error *error) {
    (void)error;
    Cpu *cpu = (Cpu *)backend;
    const Queued *queued = &cpu->queue[cpu->oldest];
    CHECK(cpu->waiting > 0 && cpu->needs_masks != queued);
    *result =
        interpreter_run(cpu->interpreter, &queued->step, queued->masks, backend->tap, backend->tap_context);
    cpu->oldest = (cpu->oldest + 1) % STEPS_IN_FLIGHT;
    cpu->waiting--;
    return true;
}

static bool read_page(Backend *backend, int page, void *host, size_t bytes) {
    memcpy(host, interpreter_page(((Cpu *)backend)->interpreter, page), bytes);
    return true;
}

static bool write_page(Backend *backend, int page, const void *host, size_t bytes) {
    memcpy(interpreter_page(((Cpu *)backend)->interpreter, page), host, bytes);
    return true;
}

static double read_bandwidth(Backend *backend) { return measure_bandwidth(((Cpu *)backend)->pool); }

static void close_backend(Backend *backend) {
    Cpu *cpu = (Cpu *)backend;
    for (Queued *queued = cpu->queue; queued < cpu->queue + STEPS_IN_FLIGHT; queued++) {
        free(queued->admissions);
        free(queued->pages);
        free(queued->entries);
        free(queued->state_copies);
        free(queued->words);
        free(queued->masks);
    }
    interpreter_close(cpu->interpreter);
    if (cpu->reducer) cpu->reducer->close(cpu->reducer);
    pool_close(cpu->pool);
    free(cpu);
}

Backend *cpu_backend_open(const CpuOptions *options, Error *error) {
    const Kernels *kernels = kernels_choose(options->isa, error);
    if (!kernels) return NULL;
    Cpu *cpu = xcalloc(1, sizeof *cpu);
    cpu->kernels = kernels;
    cpu->pool = pool_open(options->threads);
    int threads = pool_threads(cpu->pool);
    snprintf(cpu->device, sizeof cpu->device, "CPU (%s, %d thread%s)", kernels->name, threads,
             threads == 1 ? "" : "s");
    cpu->backend = (Backend){.device = cpu->device,
                             .kind = kernels->name,
                             .connect = connect_ranks,
                             .reduce = reduce,
                             .plan = plan_only,
                             .load = load,
                             .submit = submit,
                             .supply_masks = supply_masks,
                             .wait = wait_for_step,
                             .read_page = read_page,
                             .write_page = write_page,
                             .read_bandwidth = read_bandwidth,
                             .close = close_backend};
    return &cpu->backend;
}
