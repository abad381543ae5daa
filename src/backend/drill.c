#include "backend/drill.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/clock.h"
#include "base/mix.h"

/* All sequences share the prompt and its pages, as they would through the prefix cache. */
enum { PROMPT = 256, LONGEST = 320, SLOTS = 21, MOST_STREAMS = 16 };

const Exercise DRILL[EXERCISES] = {
    {"prompt of 256", 0, 1, 0, PROMPT, 1},         {"24 more", 0, 1, PROMPT, 24, 1},
    {"1 stream", 0, 1, PROMPT + 24, 1, 4},         {"4 streams", 1, 4, PROMPT, 1, 2},
    {"16 streams", 5, MOST_STREAMS, PROMPT, 1, 1},
};

typedef struct {
    Backend *backend;
    const Program *program;
    Plan plan;
    Recording *recording; /* NULL while timing */
    int exercise;
    float *before; /* the residual stream at the last tap */
} Drill;

static bool load(Drill *drill, bool fp8_cache, Error *error) {
    enum { WIDEST_VALUE = sizeof(float) };
    size_t positions = 2 * (size_t)(PROMPT + SLOTS * (LONGEST - PROMPT));
    Limits limits = {.max_len = LONGEST,
                     .max_slots = SLOTS,
                     .max_rows = PROMPT,
                     .max_top = drill->program->vocab,
                     .memory_share = 1,
                     .cache_bytes = positions * drill->program->cache_width * WIDEST_VALUE,
                     .fp8_cache = fp8_cache};
    if (!drill->backend->load(drill->backend, drill->program, &limits, &drill->plan, error)) return false;
    CHECK((LONGEST - PROMPT) % drill->plan.page_tokens == 0);
    return true;
}

static int32_t token_at(const Drill *drill, int slot, int position) {
    return (int32_t)(mix64((uint64_t)(position < PROMPT ? 0 : slot) * LONGEST + position + 1) %
                     drill->program->vocab);
}

static int32_t page_at(const Drill *drill, int slot, int index) {
    int page_tokens = drill->plan.page_tokens;
    return index < PROMPT / page_tokens ? index : index + slot * (LONGEST - PROMPT) / page_tokens;
}

static float *more_rows(const Drill *drill, Stage stage, int rows, int width) {
    Results *result = &drill->recording->results[drill->exercise][stage];
    size_t first = (size_t)result->rows * width;
    result->rows += rows, result->width = width;
    result->values = xrealloc(result->values, (size_t)result->rows * width * sizeof(float));
    return result->values + first;
}

static void tap(void *context, int op_index, const float *residual, int rows) {
    Drill *drill = context;
    size_t count = (size_t)rows * drill->program->hidden;
    float *added = more_rows(drill, (Stage)op_index, rows, drill->program->hidden);
    for (size_t i = 0; i < count; i++) added[i] = op_index ? residual[i] - drill->before[i] : residual[i];
    memcpy(drill->before, residual, count * sizeof *residual);
}

static void keep_logprobs(const Drill *drill, const StepResult *result) {
    int vocab = drill->program->vocab;
    float *row = more_rows(drill, STAGE_HEAD, result->score_count, vocab);
    for (int i = 0; i < result->score_count; i++, row += vocab) {
        const Alternative *top = result->top + (size_t)i * vocab;
        float mean = 0;
        for (int j = 0; j < vocab; j++) row[j] = NAN, mean += top[j].logprob / (float)vocab;
        for (int j = 0; j < vocab; j++)
            if (top[j].token >= 0 && top[j].token < vocab) row[top[j].token] = top[j].logprob - mean;
        if (result->scores[i].token != top->token) row[0] = NAN; /* the draw is greedy */
    }
}

static bool run(const Drill *drill, const Step *step, Error *error) {
    StepResult result;
    drill->backend->submit(drill->backend, step);
    if (!drill->backend->wait(drill->backend, &result, error)) return false;
    if (drill->recording && result.score_count) keep_logprobs(drill, &result);
    return true;
}

/* Admitting a sequence anew replaces the token that it last drew. */
static bool admit(const Drill *drill, int slot, int length, Error *error) {
    int32_t words[LONGEST];
    PageUpdate pages[LONGEST];
    int page_count = CEIL_DIV(length, drill->plan.page_tokens);
    for (int i = 0; i < length; i++) words[i] = token_at(drill, slot, i);
    for (int i = 0; i < page_count; i++) pages[i] = (PageUpdate){slot, 0, i, page_at(drill, slot, i)};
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
    return run(drill, &step, error);
}

static bool run_step(const Drill *drill, int number, double *seconds, Error *error) {
    const Exercise *exercise = &DRILL[drill->exercise];
    int position = exercise->position + number * exercise->rows;
    Entry entries[MOST_STREAMS];
    for (int i = 0; i < exercise->streams; i++) {
        entries[i] = (Entry){.slot = exercise->first_slot + i,
                             .position = position,
                             .rows = exercise->rows,
                             .scored = 1,
                             .samples = 1,
                             .top = drill->recording ? drill->program->vocab : -1,
                             .mask = -1};
        if (!admit(drill, entries[i].slot, position + exercise->rows, error)) return false;
    }
    double start = clock_seconds();
    bool ok = run(drill, &(Step){.entries = entries, .entry_count = exercise->streams}, error);
    *seconds = clock_seconds() - start;
    return ok;
}

bool drill_record(Backend *backend, const Program *excerpt, bool fp8_cache, Recording *recording,
                  Error *error) {
    Drill drill = {backend, excerpt, .recording = recording,
                   .before = xcalloc((size_t)PROMPT * excerpt->hidden, sizeof(float))};
    *recording = (Recording){0};
    backend->tap = tap, backend->tap_context = &drill;
    double unused;
    bool ok = load(&drill, fp8_cache, error);
    for (; ok && drill.exercise < EXERCISES; drill.exercise++)
        for (int i = 0; ok && i < DRILL[drill.exercise].steps; i++) ok = run_step(&drill, i, &unused, error);
    free(drill.before);
    return ok;
}

/* The best of several runs, as the first also loads the kernels. A slow device runs fewer. */
bool drill_time(Backend *backend, const Program *excerpt, bool fp8_cache, double step_seconds[EXERCISES],
                Error *error) {
    enum { MOST_RUNS = 20 };
    Drill drill = {backend, excerpt, .recording = NULL};
    if (!load(&drill, fp8_cache, error)) return false;
    for (; drill.exercise < EXERCISES; drill.exercise++) {
        double best = INFINITY, seconds = 0, end = clock_seconds() + 1;
        for (int i = 0; i < MOST_RUNS && clock_seconds() < end; i++) {
            if (!run_step(&drill, 0, &seconds, error)) return false;
            best = fmin(best, seconds);
        }
        step_seconds[drill.exercise] = best;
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

double recording_error(const Recording *found, const Recording *expected, int exercise, Stage stage) {
    const Results *got = &found->results[exercise][stage], *wanted = &expected->results[exercise][stage];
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
    for (int exercise = 0; exercise < EXERCISES; exercise++)
        for (Stage stage = 0; stage < STAGES; stage++) free(recording->results[exercise][stage].values);
}
