#include "server/metrics.h"

#include <inttypes.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/utf8.h"

enum { MAX_BUCKETS = 24 };

/* Upper bounds, ended by 0. */
static const double FIRST_TOKEN_SECONDS[MAX_BUCKETS] = {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1,
                                                        0.25,  0.5,   0.75, 1,    2.5,  5,    7.5,  10,
                                                        20,    40,    80,   160,  640,  2560};
static const double TOKEN_SECONDS[MAX_BUCKETS] = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1,
                                                  0.15,  0.2,    0.3,   0.4,  0.5,   0.75, 1,     2.5,
                                                  5,     7.5,    10,    20,   40,    80};
static const double REQUEST_SECONDS[MAX_BUCKETS] = {0.3, 0.5, 0.8, 1,  1.5, 2,   2.5, 5,   10,   15,  20,
                                                    30,  40,  50,  60, 120, 240, 480, 960, 1920, 7680};
static const double TOKENS[MAX_BUCKETS] = {1,   2,   5,   10,  20,  50,  100, 200, 500, 1e3,
                                           2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5, 5e5, 1e6};
static const double SAMPLES[MAX_BUCKETS] = {1, 2, 5, 10, 20};

typedef enum {
    FIRST_TOKEN,
    TOKEN_GAP,
    TIME_PER_TOKEN,
    WHOLE_TIME,
    QUEUE_TIME,
    PREFILL_TIME,
    DECODE_TIME,
    INFERENCE_TIME,
    PROMPT_TOKENS,
    OUTPUT_TOKENS,
    COMPUTED_TOKENS,
    LONGEST_OUTPUT,
    MAX_TOKENS,
    SAMPLE_COUNT,
    HISTOGRAM_COUNT
} Measure;

static const struct {
    const char *name, *help;
    const double *bounds;
} MEASURES[HISTOGRAM_COUNT] = {
    [FIRST_TOKEN] = {"time_to_first_token_seconds", "From queueing to the first token.", FIRST_TOKEN_SECONDS},
    [TOKEN_GAP] = {"inter_token_latency_seconds", "Between the steps of a sequence.", TOKEN_SECONDS},
    [TIME_PER_TOKEN] = {"request_time_per_output_token_seconds", "Decode time over tokens.", TOKEN_SECONDS},
    [WHOLE_TIME] = {"e2e_request_latency_seconds", "From queueing to the end.", REQUEST_SECONDS},
    [QUEUE_TIME] = {"request_queue_time_seconds", "From queueing to the first step.", REQUEST_SECONDS},
    [PREFILL_TIME] = {"request_prefill_time_seconds", "From the first step to a token.", REQUEST_SECONDS},
    [DECODE_TIME] = {"request_decode_time_seconds", "From the first token to the end.", REQUEST_SECONDS},
    [INFERENCE_TIME] = {"request_inference_time_seconds", "From the first step to the end.", REQUEST_SECONDS},
    [PROMPT_TOKENS] = {"request_prompt_tokens", "Tokens of a prompt.", TOKENS},
    [OUTPUT_TOKENS] = {"request_generation_tokens", "Tokens of an output.", TOKENS},
    [COMPUTED_TOKENS] = {"request_prefill_kv_computed_tokens", "Prompt tokens not in the cache.", TOKENS},
    [LONGEST_OUTPUT] = {"request_max_num_generation_tokens", "Tokens of a prompt's longest output.", TOKENS},
    [MAX_TOKENS] = {"request_params_max_tokens", "The limit on an output.", TOKENS},
    [SAMPLE_COUNT] = {"request_params_n", "Samples of a prompt.", SAMPLES},
};

typedef enum { OUTCOME_STOP, OUTCOME_LENGTH, OUTCOME_ABORT, OUTCOME_ERROR, OUTCOME_COUNT } Outcome;

typedef struct {
    uint64_t counts[MAX_BUCKETS]; /* not cumulative; the one after the last bound has none */
    double sum;
} Histogram;

struct Metrics {
    Histogram histograms[HISTOGRAM_COUNT];
    uint64_t outcomes[OUTCOME_COUNT];
    uint64_t cached_tokens;
};

Metrics *metrics_new(void) { return xcalloc(1, sizeof(Metrics)); }

static void record(Metrics *metrics, Measure measure, double value) {
    const double *bounds = MEASURES[measure].bounds;
    int bucket = 0;
    while (bounds[bucket] > 0 && value > bounds[bucket]) bucket++;
    metrics->histograms[measure].counts[bucket]++;
    metrics->histograms[measure].sum += value;
}

/* The samples of a prompt lie side by side, and the last to end speaks for them all. */
static void record_samples(Metrics *metrics, const Choice *choice) {
    int samples = choice->request->samples;
    const Choice *first = choice - choice->index % samples;
    size_t longest = 0;
    for (const Choice *sample = first; sample < first + samples; sample++) {
        if (!sample->ending) return;
        longest = MAX(longest, sample->output.count);
    }
    record(metrics, LONGEST_OUTPUT, (double)longest);
    record(metrics, SAMPLE_COUNT, samples);
}

static void record_end(Metrics *metrics, const Choice *choice, const Event *event, double now) {
    const Timings *times = &event->timings;
    double prompt = (double)choice->prompt->tokens.count, output = (double)choice->output.count;
    metrics->outcomes[choice->ending == ENDING_LENGTH ? OUTCOME_LENGTH : OUTCOME_STOP]++;
    record(metrics, WHOLE_TIME, now - times->submitted);
    record(metrics, PROMPT_TOKENS, prompt);
    record(metrics, COMPUTED_TOKENS, prompt - event->cached_tokens);
    record(metrics, OUTPUT_TOKENS, output);
    record(metrics, MAX_TOKENS, choice->prompt->max_tokens);
    record_samples(metrics, choice);
    if (!choice->output.count) return;
    record(metrics, QUEUE_TIME, times->scheduled - times->submitted);
    record(metrics, PREFILL_TIME, times->first_token - times->scheduled);
    record(metrics, DECODE_TIME, now - times->first_token);
    record(metrics, INFERENCE_TIME, now - times->scheduled);
    if (output > 1) record(metrics, TIME_PER_TOKEN, (now - times->first_token) / (output - 1));
}

void metrics_observe(Metrics *metrics, Meter *meter, const Choice *choice, const Event *event, double now) {
    if (event->kind == EVENT_TOKEN && !meter->ended) {
        if (meter->last_token_at == 0) {
            record(metrics, FIRST_TOKEN, now - event->timings.submitted);
            metrics->cached_tokens += event->cached_tokens;
        } else if (now > meter->last_token_at) {
            record(metrics, TOKEN_GAP, now - meter->last_token_at);
        }
        meter->last_token_at = now;
    }
    if (meter->ended || (!choice->ending && event->kind != EVENT_FINISH)) return;
    meter->ended = true;
    if (choice->ending)
        record_end(metrics, choice, event, now);
    else
        metrics->outcomes[event->reason == FINISH_ERROR ? OUTCOME_ERROR : OUTCOME_ABORT]++;
}

typedef struct {
    Buffer *out;
    Buffer labels; /* that every sample has */
} Page;

static void append_label_value(Buffer *out, const char *text) {
    for (const char *end = text + strlen(text); text < end;) {
        uint32_t code;
        text += utf8_decode(text, (size_t)(end - text), &code);
        if (code == '\\' || code == '"' || code == '\n') buffer_putc(out, '\\');
        utf8_append(out, code == '\n' ? 'n' : code);
    }
}

static void write_head(Page *page, const char *name, const char *type, const char *help) {
    buffer_printf(page->out, "# HELP vllm:%s %s\n# TYPE vllm:%s %s\n", name, help, name, type);
}

static void write_single(Page *page, const char *name, const char *type, const char *help, double value) {
    write_head(page, name, type, help);
    buffer_printf(page->out, "vllm:%s{%s} %.15g\n", name, page->labels.data, value);
}

static void write_counter(Page *page, const char *name, const char *help, uint64_t value) {
    write_single(page, name, "counter", help, (double)value);
}

static void write_histogram(Page *page, const char *name, const char *help, const double *bounds,
                            const Histogram *histogram) {
    const char *labels = page->labels.data;
    write_head(page, name, "histogram", help);
    uint64_t count = 0;
    for (int i = 0; i == 0 || bounds[i - 1] > 0; i++) {
        count += histogram->counts[i];
        buffer_printf(page->out, "vllm:%s_bucket{%s,le=\"", name, labels);
        /* Queries match a bound as text, so it is spelled as Python does. */
        if (bounds[i] > 0)
            json_format_double(page->out, bounds[i]);
        else
            buffer_puts(page->out, "+Inf");
        buffer_printf(page->out, "\"} %" PRIu64 "\n", count);
    }
    buffer_printf(page->out, "vllm:%s_count{%s} %" PRIu64 "\n", name, labels, count);
    buffer_printf(page->out, "vllm:%s_sum{%s} %.15g\n", name, labels, histogram->sum);
}

static void write_steps(Page *page, const EngineStats *stats) {
    double bounds[STEP_BUCKETS] = {0};
    Histogram steps = {.sum = (double)stats->step_rows};
    for (int i = 0; i < STEP_BUCKETS - 1; i++) bounds[i] = 1 << i;
    memcpy(steps.counts, stats->steps_by_rows, sizeof stats->steps_by_rows);
    write_histogram(page, "iteration_tokens_total", "Tokens in a step.", bounds, &steps);
}

static void write_drafts(Page *page, const DraftStats *stats, const ServerOptions *server) {
    static const char by_position[] = "spec_decode_num_accepted_tokens_per_pos_total";
    write_counter(page, "spec_decode_num_drafts_total", "Runs of drafts verified.", stats->with_drafts);
    write_counter(page, "spec_decode_num_draft_tokens_total", "Draft tokens verified.", stats->drafted);
    write_counter(page, "spec_decode_num_accepted_tokens_total", "Draft tokens accepted.", stats->accepted);
    write_head(page, by_position, "counter", "Draft tokens accepted, by their place in the run.");
    for (int i = 0; i < server->drafts; i++)
        buffer_printf(page->out, "vllm:%s{%s,position=\"%d\"} %" PRIu64 "\n", by_position, page->labels.data,
                      i, stats->accepted_at[i]);
    write_single(page, "spec_decode_depth_varies", "gauge", "1 if each step chooses its number of drafts.",
                 server->varies_depth);
    write_single(page, "spec_decode_estimated_seconds_total", "counter", "Decoding, by the plan's estimate.",
                 stats->seconds);
    write_single(page, "spec_decode_estimated_plain_seconds_total", "counter",
                 "The same for the same tokens without drafts.", stats->plain_seconds);
}

/* `values` has an entry for each tier, of which those from `first` on count. */
static void write_by_tier(Page *page, const char *name, const char *type, const char *help, Tier first,
                          const uint64_t *values) {
    write_head(page, name, type, help);
    for (Tier tier = first; tier < TIER_COUNT; tier++)
        buffer_printf(page->out, "vllm:%s{%s,source=\"%s\"} %" PRIu64 "\n", name, page->labels.data,
                      tier_name(tier), values[tier]);
}

#define BY_TIER(stats, field, unit)                                                                          \
    ((const uint64_t[TIER_COUNT]){(stats)->tiers[TIER_DEVICE].field * (unit),                                \
                                  (stats)->tiers[TIER_HOST].field * (unit),                                  \
                                  (stats)->tiers[TIER_DISK].field * (unit)})

/* As in vLLM, the prefix cache's own hits are the device's, and the lower tiers are asked for the rest. */
static void write_tiers(Page *page, const EngineStats *stats) {
    uint64_t device_hits = stats->tiers[TIER_DEVICE].hit_tokens;
    bool has_tiers = stats->tiers[TIER_HOST].pages || stats->tiers[TIER_DISK].pages;
    size_t bytes = stats->page_bytes;
    write_counter(page, "prefix_cache_queries_total", "Tokens sought in the cache.", stats->prefix_queries);
    write_counter(page, "prefix_cache_hits_total", "Tokens found on the device.", device_hits);
    write_counter(page, "external_prefix_cache_queries_total", "Tokens sought in host memory and on disk.",
                  has_tiers ? stats->prefix_queries - device_hits : 0);
    write_counter(page, "external_prefix_cache_hits_total", "Tokens found in host memory and on disk.",
                  stats->prefix_hits - device_hits);
    write_by_tier(page, "prompt_tokens_cached_by_source_total", "counter", "Tokens found in each tier.",
                  TIER_DEVICE, BY_TIER(stats, hit_tokens, 1));
    write_by_tier(page, "kv_cache_capacity_bytes", "gauge", "The size of each tier, on one rank.",
                  TIER_DEVICE, BY_TIER(stats, pages, bytes));
    write_by_tier(page, "kv_cache_stored_bytes", "gauge", "How much of that holds prefixes.", TIER_DEVICE,
                  BY_TIER(stats, cached_pages, bytes));
    write_by_tier(page, "kv_cache_saved_bytes_total", "counter", "Pages written to each tier.", TIER_HOST,
                  BY_TIER(stats, saved_pages, bytes));
    write_by_tier(page, "kv_cache_loaded_bytes_total", "counter", "Pages read from each tier.", TIER_HOST,
                  BY_TIER(stats, loaded_pages, bytes));
    write_by_tier(page, "kv_cache_failed_saves_total", "counter", "Pages that a tier could not take.",
                  TIER_HOST, BY_TIER(stats, failed_saves, 1));
    write_by_tier(page, "kv_cache_failed_loads_total", "counter", "Pages that were damaged or unreadable.",
                  TIER_HOST, BY_TIER(stats, failed_loads, 1));
    write_single(page, "kv_cache_pending_copies", "gauge", "Pages on their way between tiers.",
                 stats->pending_copies);
}

static void write_engine(Page *page, const ServerOptions *server) {
    EngineStats stats = engine_stats(server->engine);
    write_single(page, "num_requests_running", "gauge", "Sequences in the batch.", stats.running);
    write_single(page, "num_requests_waiting", "gauge", "Sequences in the queue.", stats.waiting);
    write_single(page, "kv_cache_usage_perc", "gauge", "Share of the cache in use, 0 to 1.", stats.cache_use);
    write_counter(page, "prompt_tokens_total", "Prompt tokens, cached or not.", stats.prompt_tokens);
    write_counter(page, "generation_tokens_total", "Sampled tokens.", stats.output_tokens);
    write_tiers(page, &stats);
    write_counter(page, "num_preemptions_total", "Sequences sent back to the queue.", stats.preemptions);
    write_counter(page, "offloaded_expert_queries_total", "Experts of host memory that decoding needed.",
                  stats.experts.lookups);
    write_counter(page, "offloaded_expert_hits_total", "Those that were on the GPU already.",
                  stats.experts.lookups - stats.experts.misses);
    write_steps(page, &stats);
    if (server->drafts) write_drafts(page, &stats.drafts, server);

    write_head(page, "cache_config_info", "gauge", "The cache's settings, as labels.");
    buffer_printf(page->out,
                  "vllm:cache_config_info{%s,block_size=\"%d\",num_gpu_blocks=\"%d\",cache_dtype=\"%s\","
                  "enable_prefix_caching=\"%s\"} 1\n",
                  page->labels.data, server->page_tokens, server->page_count,
                  cache_type_name(server->cache_type), server->no_prefix_cache ? "False" : "True");
}

void metrics_write(const Metrics *metrics, const ServerOptions *server, Buffer *out) {
    static const char *const outcomes[OUTCOME_COUNT] = {"stop", "length", "abort", "error"};
    Page page = {.out = out};
    buffer_puts(&page.labels, "engine=\"0\",model_name=\"");
    append_label_value(&page.labels, server->names[0]);
    buffer_putc(&page.labels, '"');

    write_engine(&page, server);
    write_counter(&page, "prompt_tokens_cached_total", "Prompt tokens not computed.", metrics->cached_tokens);
    write_counter(&page, "log_lines_dropped_total", "Lines of the log that nobody read.",
                  log_dropped_lines());
    write_head(&page, "request_success_total", "counter", "Sequences that have ended.");
    for (int i = 0; i < OUTCOME_COUNT; i++)
        buffer_printf(out, "vllm:request_success_total{%s,finished_reason=\"%s\"} %" PRIu64 "\n",
                      page.labels.data, outcomes[i], metrics->outcomes[i]);
    for (int i = 0; i < HISTOGRAM_COUNT; i++)
        write_histogram(&page, MEASURES[i].name, MEASURES[i].help, MEASURES[i].bounds,
                        &metrics->histograms[i]);
    buffer_free(&page.labels);
}
