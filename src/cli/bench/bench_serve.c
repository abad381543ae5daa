/* nibble bench serve: times a server from outside. docs/benchmarks.md defines the figures. */
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/mix.h"
#include "base/pool.h"
#include "base/samples.h"
#include "cli/bench/arrivals.h"
#include "cli/bench/report.h"
#include "cli/commands.h"

typedef struct {
    Client client;
    int rounds, prefix, vocab;
    uint64_t prefix_key;
    _Atomic uint64_t next_key;
    Case shape;
    Arrivals *replies;
    atomic_bool failed;
    Error *error; /* written by the first request that fails */
} Load;

static void send_request(void *context, int index, int worker) {
    (void)worker;
    Load *load = context;
    if (load->failed) return;
    int count = load->prefix + load->shape.input;
    int32_t *prompt = xcalloc((size_t)count, sizeof *prompt);
    uint64_t own_key = mix64(load->next_key++);
    for (int i = 0; i < count; i++)
        prompt[i] = (int32_t)(mix64((i < load->prefix ? load->prefix_key : own_key) + i) % load->vocab);
    Error error;
    if (!arrivals_record(&load->client, prompt, count, load->shape.output, &load->replies[index], &error) &&
        !atomic_exchange(&load->failed, true))
        *load->error = error;
    free(prompt);
}

static void show(Report *report, Case shape, const char *name, double value, int decimals) {
    if (isfinite(value)) {
        report_add(report, shape, name, value);
        printf(" %8.*f", decimals, value);
    } else {
        printf(" %8s", "-");
    }
}

static void show_spread(Report *report, Case shape, const char *stem, Samples *samples, int decimals) {
    static const size_t PERCENTS[] = {50, 90, 99, 100};
    for (size_t i = 0; i < COUNT_OF(PERCENTS); i++) {
        char name[32];
        snprintf(name, sizeof name, "%s_ms_p%zu", stem, PERCENTS[i]);
        show(report, shape, name, 1e3 * samples_percentile(samples, PERCENTS[i]), decimals);
    }
}

static void show_case(const Load *load, int requests, double seconds, Report *report) {
    Case shape = load->shape;
    Samples firsts = {0}, gaps = {0}, rates = {0};
    for (const Arrivals *reply = load->replies; reply < load->replies + requests; reply++) {
        const double *times = reply->chunk_times;
        double decoding = times[reply->chunks - 1] - times[0];
        samples_add(&firsts, times[0] - reply->sent_at);
        if (shape.output == 1) continue;
        for (size_t i = 1; i < reply->chunks; i++) samples_add(&gaps, times[i] - times[i - 1]);
        if (decoding > 0) samples_add(&rates, (shape.output - 1) / decoding);
    }
    printf("%7d %7d %7d", shape.input, shape.output, shape.streams);
    show(report, shape, "output_tokens_per_second", (double)requests * shape.output / seconds, 1);
    show(report, shape, "stream_tokens_per_second", samples_percentile(&rates, 50), 1);
    show_spread(report, shape, "first_token", &firsts, 1);
    show_spread(report, shape, "gap", &gaps, 2);
    putchar('\n');
    fflush(stdout);
    free(firsts.values), free(gaps.values), free(rates.values);
}

/* Each stream sends its next request as soon as its last has ended. `report` is NULL for a warm-up. */
static bool run_case(Load *load, Case shape, Report *report) {
    int requests = shape.streams * (report ? load->rounds : 1);
    load->shape = shape;
    load->replies = xcalloc((size_t)requests, sizeof *load->replies);
    Pool *pool = pool_open(shape.streams);
    double start = clock_seconds();
    pool_run(pool, requests, send_request, load);
    if (report && !load->failed) show_case(load, requests, clock_seconds() - start, report);
    pool_close(pool);
    for (int i = 0; i < requests; i++) free(load->replies[i].chunk_times);
    free(load->replies);
    return !load->failed;
}

static bool run_cases(Load *load, Report *report) {
    if (!run_case(load, (Case){WARM_UP_INPUT, WARM_UP_OUTPUT, .streams = 1}, NULL)) return false;
    puts("                           output tok/s               first token, ms                        gap, "
         "ms");
    puts("  input  output streams   in all a stream"
         "      p50      p90      p99      max"
         "      p50      p90      p99      max");
    for (size_t i = 0; i < report->count; i++)
        if (!run_case(load, report->cases[i], report)) return false;
    return report_finish(report, load->client.model, NULL, load->error);
}

bool bench_serve_run(const Flags *flags, Error *error) {
    Report report;
    if (!report_open(&report, flags, "bench serve", error)) return false;
    /* Prompts differ from run to run, or the server's prefix cache would answer the second. */
    uint64_t key = mix64((uint64_t)(1e9 * clock_seconds()));
    Load load = {.rounds = (int)flags_int(flags, "rounds"),
                 .prefix = (int)flags_int(flags, "prefix-len"),
                 .vocab = (int)flags_int(flags, "vocab-size"),
                 .prefix_key = key,
                 .next_key = key,
                 .error = error};
    if (flags_given(flags, "prefix-seed")) load.prefix_key = mix64((uint64_t)flags_int(flags, "prefix-seed"));
    bool ok = client_open_by_flags(&load.client, flags, error) && run_cases(&load, &report);
    client_close(&load.client);
    report_close(&report);
    return ok;
}
