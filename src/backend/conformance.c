#include "backend/conformance.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "backend/fp8_inputs.h"
#include "base/clock.h"
#include "base/mix.h"

/* All sequences share the prompt and its pages, as they would through the prefix cache. */
enum { PROMPT = 256, LONGEST = 320, SLOTS = 21, MOST_STREAMS = 16, FP8_PROMPTS = 4 };

const Workload WORKLOAD[WORKLOADS] = {
    {"prompt of 256", 0, 1, 0, PROMPT, 1},         {"24 more", 0, 1, PROMPT, 24, 1},
    {"1 stream", 0, 1, PROMPT + 24, 1, 4},         {"4 streams", 1, 4, PROMPT, 1, 2},
    {"16 streams", 5, MOST_STREAMS, PROMPT, 1, 1}, {"4 prompts, FP8", 0, FP8_PROMPTS, 0, PROMPT, 1},
};

_Static_assert(FP8_PROMPTS *PROMPT >= FP8_INPUT_PROMPT_ROWS, "the last workload gets FP8 inputs");

typedef struct {
    Backend *backend;
    const Program *program;
    Plan plan;
    Recording *recording; /* NULL while timing */
    int workload;
    float *before; /* the residual stream at the last tap */
} Runner;

static bool load(Runner *runner, Precision precision, Error *error) {
    enum { WIDEST_VALUE = sizeof(float) };
    size_t positions = 2 * (size_t)(PROMPT + SLOTS * (LONGEST - PROMPT));
    Limits limits = {.max_len = LONGEST,
                     .max_slots = SLOTS,
                     .max_rows = precision.fp8.codes ? FP8_PROMPTS * PROMPT : PROMPT,
                     .max_top = runner->program->vocab,
                     .memory_share = 1,
                     .cache_bytes = positions * runner->program->cache_width * WIDEST_VALUE,
                     .cache_type = precision.cache_type,
                     .fp8 = precision.fp8};
    if (!runner->backend->load(runner->backend, runner->program, &limits, &runner->plan, error)) return false;
    CHECK((LONGEST - PROMPT) % runner->plan.page_tokens == 0);
    return true;
}

static int32_t token_at(const Runner *runner, int slot, int position) {
    return (int32_t)(mix64((uint64_t)(position < PROMPT ? 0 : slot) * LONGEST + position + 1) %
                     runner->program->vocab);
}

static int32_t page_at(const Runner *runner, int slot, int index) {
    int page_tokens = runner->plan.page_tokens;
    return index < PROMPT / page_tokens ? index : index + slot * (LONGEST - PROMPT) / page_tokens;
}

static float *more_rows(const Runner *runner, Stage stage, int rows, int width) {
    Results *result = &runner->recording->results[runner->workload][stage];
    size_t first = (size_t)result->rows * width;
    result->rows += rows;
    result->width = width;
    result->values = xrealloc(result->values, (size_t)result->rows * width * sizeof(float));
    return result->values + first;
}

static void tap(void *context, int op_index, const float *residual, int rows) {
    Runner *runner = context;
    size_t count = (size_t)rows * runner->program->hidden;
    float *added = more_rows(runner, (Stage)op_index, rows, runner->program->hidden);
    for (size_t i = 0; i < count; i++) added[i] = op_index ? residual[i] - runner->before[i] : residual[i];
    memcpy(runner->before, residual, count * sizeof *residual);
}

static void keep_logprobs(const Runner *runner, const StepResult *result) {
    int vocab = runner->program->vocab;
    float *row = more_rows(runner, STAGE_HEAD, result->score_count, vocab);
    for (int i = 0; i < result->score_count; i++, row += vocab) {
        const TopLogprob *top = result->top + (size_t)i * vocab;
        float mean = 0;
        for (int j = 0; j < vocab; j++) row[j] = NAN, mean += top[j].logprob / (float)vocab;
        for (int j = 0; j < vocab; j++)
            if (top[j].token >= 0 && top[j].token < vocab) row[top[j].token] = top[j].logprob - mean;
        if (result->scores[i].token != top->token) row[0] = NAN; /* sampling is greedy */
    }
}

static bool run(const Runner *runner, const Step *step, Error *error) {
    StepResult result;
    runner->backend->submit(runner->backend, step);
    if (!runner->backend->wait(runner->backend, &result, error)) return false;
    if (runner->recording && result.score_count) keep_logprobs(runner, &result);
    return true;
}

/* Admitting a sequence anew replaces the token that it last sampled. */
static bool admit(const Runner *runner, int slot, int length, Error *error) {
    int32_t words[LONGEST];
    PageUpdate pages[LONGEST];
    int page_count = CEIL_DIV(length, runner->plan.page_tokens);
    for (int i = 0; i < length; i++) words[i] = token_at(runner, slot, i);
    for (int i = 0; i < page_count; i++) pages[i] = (PageUpdate){slot, 0, i, page_at(runner, slot, i)};
    Admission admission = {.sampling = {.top_p = 1, .repetition_penalty = 1},
                           .slot = slot,
                           .token_count = length,
                           .prompt_count = length};
    Step step = {.admissions = &admission,
                 .admission_count = 1,
                 .pages = pages,
                 .page_count = page_count,
                 .words = words,
                 .word_count = length};
    return run(runner, &step, error);
}

static bool run_step(const Runner *runner, int number, double *seconds, Error *error) {
    const Workload *workload = &WORKLOAD[runner->workload];
    int position = workload->position + number * workload->rows;
    Entry entries[MOST_STREAMS];
    for (int i = 0; i < workload->streams; i++) {
        entries[i] = (Entry){.slot = workload->first_slot + i,
                             .position = position,
                             .rows = workload->rows,
                             .scored = 1,
                             .samples = 1,
                             .top = runner->recording ? runner->program->vocab : -1,
                             .mask = -1};
        if (!admit(runner, entries[i].slot, position + workload->rows, error)) return false;
    }
    double start = clock_seconds();
    bool ok = run(runner, &(Step){.entries = entries, .entry_count = workload->streams}, error);
    *seconds = clock_seconds() - start;
    return ok;
}

bool conformance_record(Backend *backend, const Program *one_layer, Precision precision, Recording *recording,
                        Error *error) {
    Runner runner = {backend, one_layer, .recording = recording,
                     .before = xcalloc((size_t)FP8_PROMPTS * PROMPT * one_layer->hidden, sizeof(float))};
    *recording = (Recording){0};
    backend->tap = tap;
    backend->tap_context = &runner;
    double unused;
    bool ok = load(&runner, precision, error);
    for (; ok && runner.workload < workload_count(precision); runner.workload++)
        for (int i = 0; ok && i < WORKLOAD[runner.workload].steps; i++)
            ok = run_step(&runner, i, &unused, error);
    free(runner.before);
    return ok;
}

/* The best of several runs, as the first also loads the kernels. A slow device runs fewer. */
bool conformance_time(Backend *backend, const Program *one_layer, Precision precision,
                      double step_seconds[WORKLOADS], Error *error) {
    enum { MOST_RUNS = 20 };
    Runner runner = {backend, one_layer, .recording = NULL};
    if (!load(&runner, precision, error)) return false;
    for (; runner.workload < workload_count(precision); runner.workload++) {
        double best = INFINITY, seconds = 0, end = clock_seconds() + 1;
        for (int i = 0; i < MOST_RUNS && clock_seconds() < end; i++) {
            if (!run_step(&runner, 0, &seconds, error)) return false;
            best = fmin(best, seconds);
        }
        step_seconds[runner.workload] = best;
    }
    return true;
}

static double squared_size(const Results *results, int row) {
    const float *values = results->values + (size_t)row * results->width;
    double sum = 0;
    for (int i = 0; i < results->width; i++) sum += pow(values[i], 2);
    return sum;
}

/* A geometric mean, since a model's first row can be thousands of times the size of the others. */
static double usual_squared_size(const Results *results) {
    double logs = 0;
    for (int row = 0; row < results->rows; row++) logs += log(fmax(squared_size(results, row), FLT_MIN));
    return exp(logs / results->rows);
}

double recording_error(const Recording *found, const Recording *expected, int workload, Stage stage) {
    const Results *got = &found->results[workload][stage], *wanted = &expected->results[workload][stage];
    if (got->rows != wanted->rows) return INFINITY;
    double sum = 0, usual = usual_squared_size(wanted);
    for (int row = 0; row < wanted->rows; row++) {
        double wrong = 0;
        for (size_t i = (size_t)row * wanted->width; i < (size_t)(row + 1) * wanted->width; i++)
            wrong += pow(got->values[i] - wanted->values[i], 2);
        sum += wrong / fmax(squared_size(wanted, row), usual);
    }
    return isnan(sum) ? INFINITY : sqrt(sum / wanted->rows);
}

void recording_free(Recording *recording) {
    for (int workload = 0; workload < WORKLOADS; workload++)
        for (Stage stage = 0; stage < STAGES; stage++) free(recording->results[workload][stage].values);
}
