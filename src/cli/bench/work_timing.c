#include "cli/bench/work_timing.h"

#include <math.h>
#include <stdatomic.h>
#include <string.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/mix.h"
#include "base/pool.h"
#include "base/samples.h"
#include "cli/bench/report.h"

/* Long work is steady enough without repeats: no round starts after this time. */
enum { ENOUGH_SECONDS = 10 };

/* Prompts of random ids. Two with the same key have the same ids, as far as both go. */
typedef struct {
    int count;
    uint64_t first_key; /* the others follow */
    int length;
    uint64_t tail_key; /* for the ids that come after `length` */
    int tail_length;
} Prompts;

typedef struct {
    double seconds;
    int64_t cached_tokens; /* -1 if the server does not say */
} Outcome;

typedef struct {
    const WorkTimer *timer;
    const Work *work;
    uint64_t first_key;
    atomic_bool failed;
    Error *error; /* written by the first agent that fails */
} Agents;

static uint64_t take_keys(WorkTimer *timer, int count) {
    timer->next_key += (uint64_t)count;
    return timer->next_key - (uint64_t)count;
}

static void write_ids(JsonWriter *json, uint64_t key, int length, int vocab) {
    for (int i = 0; i < length; i++) json_write_int(json, NULL, (int64_t)(mix64(mix64(key) + i) % vocab));
}

static char *write_request(const WorkTimer *timer, Prompts prompts, int output) {
    Buffer body = {0};
    JsonWriter json = {.out = &body};
    json_begin_object(&json, NULL);
    json_write_string(&json, "model", timer->client.model);
    json_begin_array(&json, "prompt");
    for (int i = 0; i < prompts.count; i++) {
        json_begin_array(&json, NULL);
        write_ids(&json, prompts.first_key + i, prompts.length, timer->vocab);
        write_ids(&json, prompts.tail_key, prompts.tail_length, timer->vocab);
        json_end_array(&json);
    }
    json_end_array(&json);
    json_write_int(&json, "max_tokens", output);
    json_write_bool(&json, "ignore_eos", true);
    json_write_int(&json, "temperature", 1);
    json_write_int(&json, "top_p", 1);
    json_end_object(&json);
    return buffer_take(&body);
}

/* All prompts go in one request, so that they start together and no client thread competes with the server.
 */
static bool complete(const WorkTimer *timer, Prompts prompts, int output, Outcome *outcome, Error *error) {
    char *body = write_request(timer, prompts, output);
    Buffer text = {0};
    double start = clock_seconds();
    bool ok = client_post(&timer->client, "/v1/completions", body, &text, error);
    outcome->seconds = clock_seconds() - start;
    json_t *reply = ok ? json_read_text(buffer_text(&text), text.size, error) : NULL;
    if (ok && !reply) ok = error_wrap(error, "the reply is not JSON");

    const json_t *usage = json_object_get(reply, "usage");
    const json_t *cached = json_object_get(json_object_get(usage, "prompt_tokens_details"), "cached_tokens");
    outcome->cached_tokens = json_is_integer(cached) ? json_integer_value(cached) : -1;
    long long asked = (long long)prompts.count * output;
    long long got = json_integer_value(json_object_get(usage, "completion_tokens"));
    if (ok && got != asked)
        ok = error_set(error,
                       "asked for %lld tokens, but the usage has %lld; the server must honour ignore_eos",
                       asked, got);
    json_decref(reply);
    buffer_free(&text);
    free(body);
    return ok || error_wrap(error, "%s/v1/completions", timer->client.url);
}

/* Summed over its labels. A server without the counter, or without /metrics, has 0. */
static double read_metric(const WorkTimer *timer, const char *name) {
    Buffer page = {0};
    Error ignored;
    double sum = 0;
    char *rest = client_get_metrics(&timer->client, &page, &ignored) ? page.data : NULL;
    while (rest) {
        const char *line = strsep(&rest, "\n");
        if (strncmp(line, name, strlen(name)) != 0) continue;
        const char *labels_end = strrchr(line, '}');
        sum += strtod(labels_end ? labels_end + 1 : line + strlen(name), NULL);
    }
    buffer_free(&page);
    return sum;
}

static bool depth_varies(const WorkTimer *timer) {
    return read_metric(timer, "vllm:spec_decode_depth_varies") > 0;
}

/* Only at a fixed depth are they the steps. */
static double count_drafts(const WorkTimer *timer) {
    return depth_varies(timer) ? 0 : read_metric(timer, "vllm:spec_decode_num_drafts_total");
}

bool work_warm_up(WorkTimer *timer, ServerDrafts *drafts, Error *error) {
    /* The prompt has the same ids twice, so that a server which drafts from repeats has its chance. */
    uint64_t key = take_keys(timer, 1);
    Prompts prompt = {1, key, WARM_UP_INPUT / 2, key, WARM_UP_INPUT / 2};
    Outcome outcome;
    if (!complete(timer, prompt, WARM_UP_OUTPUT, &outcome, error)) return false;
    *drafts = depth_varies(timer) ? DRAFTS_VARYING : count_drafts(timer) > 0 ? DRAFTS_FIXED : DRAFTS_NONE;
    return true;
}

/* One round of decoding or of speculative steps. A reply of one token has every cost but theirs. */
static bool time_decoding(const WorkTimer *timer, const Work *work, Prompts prompts, Outcome *outcome,
                          Error *error) {
    bool counts_steps = work->kind == WORK_STEP;
    double drafts_before = counts_steps ? count_drafts(timer) : 0;
    Outcome fixed;
    if (!complete(timer, prompts, work->output + 1, outcome, error)) return false;
    double steps = counts_steps ? (count_drafts(timer) - drafts_before) / work->streams : work->output;
    if (steps <= 0)
        return error_set(error, "/metrics counted no drafts of a fixed depth; start the server with "
                                "--speculative-config and num_speculative_tokens");
    if (!complete(timer, prompts, 1, &fixed, error)) return false;
    outcome->seconds = (outcome->seconds - fixed.seconds) / steps;
    return true;
}

/* The median time of a step for work that decodes, and otherwise of the whole request. */
static bool time_rounds(WorkTimer *timer, const Work *work, double *seconds, Error *error) {
    Prompts prompts = {work->streams, take_keys(timer, work->streams), .length = work->context};
    Outcome outcome = {0};
    bool ok = !work->context || complete(timer, prompts, 1, &outcome, error);
    Samples times = {0};
    bool missed_cache = false;
    double start = clock_seconds();
    while (ok && times.count < (size_t)timer->rounds && clock_seconds() - start < ENOUGH_SECONDS) {
        prompts.tail_key = take_keys(timer, 1);
        prompts.tail_length = work->added;
        ok = work->output ? time_decoding(timer, work, prompts, &outcome, error)
                          : complete(timer, prompts, 1, &outcome, error);
        samples_add(&times, outcome.seconds);
        /* Half of one prompt: servers cache whole pages, and vLLM counts only one prompt of a request. */
        missed_cache |= outcome.cached_tokens >= 0 && outcome.cached_tokens < work->context / 2;
    }
    if (ok && missed_cache) log_warning("%s: the server did not keep the context in its cache", work->name);
    *seconds = samples_percentile(&times, 50);
    free(times.values);
    return ok;
}

static void run_agent(void *context, int index, int worker) {
    (void)worker;
    Agents *agents = context;
    Prompts history = {1, agents->first_key + index, .length = agents->work->context};
    for (int turn = 0; turn < agents->work->turns && !agents->failed; turn++) {
        Outcome outcome;
        Error error;
        if (!complete(agents->timer, history, AGENT_REPLY_TOKENS, &outcome, &error) &&
            !atomic_exchange(&agents->failed, true))
            *agents->error = error;
        history.length += AGENT_TURN_TOKENS;
    }
}

static bool time_agents(WorkTimer *timer, const Work *work, double *seconds, Error *error) {
    Agents agents = {timer, work, take_keys(timer, work->streams), .error = error};
    Pool *pool = pool_open(work->streams);
    double start = clock_seconds();
    pool_run(pool, work->streams, run_agent, &agents);
    *seconds = clock_seconds() - start;
    pool_close(pool);
    return !agents.failed;
}

bool work_time(WorkTimer *timer, const Work *work, double *value, Error *error) {
    if (work->kind == WORK_AGENTS) return time_agents(timer, work, value, error);
    double seconds;
    if (!time_rounds(timer, work, &seconds, error)) return false;
    if (seconds <= 0) seconds = NAN;
    *value = work->kind == WORK_DECODE ? work->streams / seconds : 1e3 * seconds;
    return true;
}
