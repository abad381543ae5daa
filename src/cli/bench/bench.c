/* nibble bench: times the engine, without HTTP or a tokenizer. docs/benchmarks.md defines the figures. */
#include <errno.h>
#include <math.h>
#include <poll.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "base/mix.h"
#include "cli/bench/breakdown.h"
#include "cli/bench/report.h"
#include "cli/commands.h"
#include "cli/runtime/runtime.h"

/* Prefill lasts until every stream has a token. Decoding is timed from then until the first one finishes,
 * which is while each step holds exactly one entry of every stream. */
typedef struct {
    double prefill_seconds, decode_seconds;
    int decode_steps;       /* 0 if there was no such time */
    double tokens_per_step; /* of one stream */
} Timing;

typedef struct {
    int tokens, decode_steps;
} Stream;

typedef struct {
    Case shape;
    Stream *streams;
    int started, finished;
    int decode_steps, decode_tokens; /* summed over the streams */
    double submitted_at, prefilled_at;
    Timing timing;
} Run;

static bool submit_streams(const Runtime *runtime, Run *run, Error *error) {
    uint64_t vocab = (uint64_t)model_program(runtime->model)->vocab;
    uint64_t key = mix64((uint64_t)flags_int(runtime->flags, "seed"));
    int32_t *prompt = xcalloc((size_t)run->shape.input, sizeof *prompt);
    bool ok = true;
    for (int stream = 0; ok && stream < run->shape.streams; stream++) {
        for (int i = 0; i < run->shape.input; i++) prompt[i] = (int32_t)(mix64(key++) % vocab);
        SequenceOptions options = {
            .owner = &run->streams[stream],
            .prompt = prompt,
            .prompt_count = run->shape.input,
            .sampling = {.seed = key, .temperature = 1, .top_p = 0.95F, .repetition_penalty = 1},
            .max_tokens = run->shape.output,
            .logprobs = true,
        };
        if (stream == 0) run->submitted_at = clock_seconds();
        ok = engine_submit(runtime->engine, &options, error) != 0;
    }
    free(prompt);
    return ok;
}

/* Times come from the engine's thread, so that waking this one late changes nothing. */
static bool take_event(Run *run, const Event *event, Error *error) {
    Stream *stream = event->owner;
    if (event->kind == EVENT_FINISH) {
        if (event->reason == FINISH_ERROR) return error_set(error, "%s", event->message);
        if (run->finished++ == 0 && run->started == run->shape.streams) {
            run->timing.decode_steps = stream->decode_steps;
            run->timing.tokens_per_step = (double)run->decode_tokens / MAX(run->decode_steps, 1);
            run->timing.decode_seconds = event->timings.finished - run->prefilled_at;
        }
        return true;
    }
    if (!isfinite(event->score.logprob))
        return error_set(error,
                         "the logprob at position %d is %g: the output is wrong, so its speed is not shown",
                         event->position, event->score.logprob);
    stream->tokens++;
    if (run->started == run->shape.streams) {
        stream->decode_steps += !event->extra;
        run->decode_steps += !event->extra;
        run->decode_tokens++;
    } else if (stream->tokens == 1 && ++run->started == run->shape.streams) {
        run->prefilled_at = event->timings.first_token;
        run->timing.prefill_seconds = run->prefilled_at - run->submitted_at;
    }
    return true;
}

/* After a failure, sequences may still run: the engine is then only fit for closing. */
static bool time_case(const Runtime *runtime, Case shape, Timing *timing, Error *error) {
    Run run = {.shape = shape, .streams = xcalloc((size_t)shape.streams, sizeof *run.streams)};
    uint64_t preemptions = engine_stats(runtime->engine).preemptions;
    bool ok = submit_streams(runtime, &run, error);
    while (ok && run.finished < shape.streams) {
        struct pollfd waiting = {.fd = engine_event_fd(runtime->engine), .events = POLLIN};
        CHECK(poll(&waiting, 1, -1) >= 0 || errno == EINTR);
        const Event *events;
        size_t count = engine_take_events(runtime->engine, &events);
        for (size_t i = 0; ok && i < count; i++) ok = take_event(&run, &events[i], error);
    }
    *timing = run.timing;
    if (engine_stats(runtime->engine).preemptions != preemptions) timing->decode_steps = 0;
    free(run.streams);
    return ok;
}

static void print_figure(bool known, double value, int width, const char *unit) {
    if (known)
        printf(" %*.1f%s", width - (*unit != '\0'), value, unit);
    else
        printf(" %*s", width, "-");
}

/* Runs the case once more, with the device's clock read after each operation. */
static bool profile_case(Runtime *runtime, Case shape, double step_seconds, Report *report, Error *error) {
    const Flags *flags = runtime->flags;
    Backend *backend = runtime->device.backend;
    bool wanted =
        flags_bool(flags, "breakdown") || flags_text(flags, "json") || flags_text(flags, "baseline");
    if (!wanted || !backend->start_profile) return true;
    Timing timing;
    Profile prefill, decode;
    runtime_stop_engine(runtime);
    if (!backend->start_profile(backend, error) || !runtime_start_engine(runtime, error) ||
        !time_case(runtime, shape, &timing, error))
        return false;
    runtime_stop_engine(runtime);
    if (!backend->end_profile(backend, &prefill, &decode, error)) return false;
    breakdown_report(report, shape, &prefill, &decode, step_seconds);
    return runtime_start_engine(runtime, error);
}

static bool force_misses(Runtime *runtime, int percent, Error *error) {
    Backend *backend = runtime->device.backend;
    runtime_stop_engine(runtime);
    return backend->force_misses(backend, (float)percent / 100, error) &&
           runtime_start_engine(runtime, error);
}

/* All cases run at the first of --expert-misses. */
static bool force_first_misses(Runtime *runtime, Error *error) {
    const json_t *percents = flags_json(runtime->flags, "expert-misses");
    if (!percents) return true;
    if (!runtime->plan.offload.layers || !runtime->device.backend->force_misses)
        return error_set(
            error, "--expert-misses needs one GPU, and experts that --cpu-offload-gb keeps in host memory");
    int percent = (int)json_integer_value(json_array_get(percents, 0));
    printf("Experts: %d%% are forced to miss\n", percent);
    return force_misses(runtime, percent, error);
}

/* Runs a case again for each of them. */
static bool sweep_misses(Runtime *runtime, Case shape, Report *report, Error *error) {
    const json_t *percents = flags_json(runtime->flags, "expert-misses");
    if (!percents) return true;
    puts("\n        forced misses  counted  decode tok/s");
    report_add(report, shape, "pinned_copy_rate", runtime->plan.offload.copy_rate);
    report_add(report, shape, "host_expert_bytes", (double)runtime->plan.offload.host_bytes);
    report_add(report, shape, "expert_pool_bytes", (double)runtime->plan.offload.pool_bytes);
    ExpertCounts before = engine_stats(runtime->engine).experts;
    for (size_t i = 0; i < json_array_size(percents); i++) {
        int percent = (int)json_integer_value(json_array_get(percents, i));
        Timing timing;
        if (!force_misses(runtime, percent, error) || !time_case(runtime, shape, &timing, error))
            return false;
        ExpertCounts after = engine_stats(runtime->engine).experts;
        if (!timing.decode_steps) break;
        double missed = (double)(after.misses - before.misses) / (double)(after.lookups - before.lookups);
        double decode = timing.decode_steps * timing.tokens_per_step * shape.streams / timing.decode_seconds;
        printf("%20d%% %7.1f%% %13.1f\n", percent, 100 * missed, decode);
        char name[64];
        snprintf(name, sizeof name, "missing_%d_tokens_per_second", percent);
        report_add(report, shape, name, decode);
        snprintf(name, sizeof name, "missing_%d_counted", percent);
        report_add(report, shape, name, missed);
        before = after;
    }
    return true;
}

static void report_bandwidth(const Runtime *runtime, Case shape, double steps_per_second) {
    double bytes = (double)(program_bytes_per_token(model_program(runtime->model)) +
                            runtime_cache_bytes(runtime, shape.input + shape.output / 2));
    printf(" %13.0f", bytes);
    print_figure(steps_per_second > 0 && shape.streams == 1,
                 100 * steps_per_second * bytes / runtime->bandwidth, 10, "%");
}

static void report_drafts(Case shape, Timing timing, Report *report) {
    if (!timing.decode_steps) {
        printf(" %13s %12s", "-", "-");
        return;
    }
    double step_ms = 1e3 * timing.decode_seconds / timing.decode_steps;
    report_add(report, shape, "decode_steps_per_second", 1e3 / step_ms);
    report_add(report, shape, "tokens_per_step", timing.tokens_per_step);
    printf(" %13.3f %12.2f", step_ms, timing.tokens_per_step);
}

static bool report_case(Runtime *runtime, Case shape, Report *report, Error *error) {
    Case warm_up = {MIN(shape.input, WARM_UP_INPUT), MIN(shape.output, WARM_UP_OUTPUT),
                    .streams = shape.streams};
    Timing timing;
    if (!time_case(runtime, warm_up, &timing, error) || !time_case(runtime, shape, &timing, error))
        return false;

    bool decoded = timing.decode_steps > 0;
    if (!decoded && shape.output > 1)
        log_warning(
            "The %d streams never decoded together undisturbed: raise --output-len, --max-num-seqs or the "
            "size of the cache",
            shape.streams);
    double steps_per_second = decoded ? timing.decode_steps / timing.decode_seconds : 0;
    double decode = steps_per_second * shape.streams * timing.tokens_per_step;
    double prefill = (double)shape.streams * shape.input / timing.prefill_seconds;
    report_add(report, shape, "prefill_tokens_per_second", prefill);
    if (decoded) report_add(report, shape, "decode_tokens_per_second", decode);
    printf("%7d %7d %7d", shape.input, shape.output, shape.streams);
    print_figure(true, prefill, 14, "");
    print_figure(decoded, decode, 13, "");
    if (runtime->speculation.drafts)
        report_drafts(shape, timing, report);
    else
        report_bandwidth(runtime, shape, steps_per_second);
    putchar('\n');
    fflush(stdout);
    return profile_case(runtime, shape, decoded ? 1 / steps_per_second : 0, report, error);
}

static bool report_cases(Runtime *runtime, Report *report, Error *error) {
    const Flags *flags = runtime->flags;
    if (flags_bool(flags, "breakdown") && !runtime->device.backend->start_profile)
        return error_set(error, "--breakdown needs --device cuda; on the CPU, use a profiler such as perf");
    printf("Model:   %s (%s)%s\n", flags_text(flags, "model"), model_info(runtime->model)->family,
           runtime->dummy ? ", synthetic weights" : "");
    printf("Formats: %s\n", model_info(runtime->model)->formats);
    if (runtime->speculation.mtp) printf("MTP:     %s\n", model_info(runtime->model)->mtp_formats);
    if (!force_first_misses(runtime, error)) return false;
    printf("Device:  %s, reads %.1f GB/s\n\n", runtime->device.backend->device, runtime->bandwidth / 1e9);
    printf("  input  output streams  prefill tok/s  decode tok/s %s\n",
           runtime->speculation.drafts ? "      ms/step  tokens/step" : "  bytes/token  bandwidth");
    for (size_t i = 0; i < report->count; i++)
        if (!report_case(runtime, report->cases[i], report, error)) return false;
    return sweep_misses(runtime, report->cases[0], report, error) &&
           report_finish(report, flags_text(flags, "model"), runtime->device.backend->device, error);
}

bool bench_run(const Flags *flags, Error *error) {
    Report report;
    if (!report_open(&report, flags, "bench", error)) return false;
    LoadOptions options = {.no_prefix_cache = true,
                           .measure_bandwidth = true,
                           .drafts_only_if_given = true,
                           .always_draft = true};
    for (const Case *shape = report.cases; shape < report.cases + report.count; shape++) {
        options.needed_len = MAX(options.needed_len, shape->input + shape->output);
        options.max_slots = MAX(options.max_slots, shape->streams);
    }
    Runtime runtime;
    bool ok = runtime_open(&runtime, flags, error) && runtime_load(&runtime, &options, error);
    if (ok) runtime_log_laps(&runtime);
    ok = ok && report_cases(&runtime, &report, error);
    runtime_close(&runtime, ok ? NULL : error);
    report_close(&report);
    return ok;
}
