#include "cli/runtime/runtime.h"

#include <inttypes.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "cli/runtime/offload_flags.h"
#include "cli/runtime/open_checkpoint.h"
#include "cli/runtime/settle_plan.h"
#include "cli/runtime/slow_paths.h"
#include "cli/runtime/spell_bytes.h"
#include "cli/runtime/tier_flags.h"

static bool read_flags(Runtime *runtime, const Flags *flags, Error *error) {
    double now = clock_seconds();
    *runtime = (Runtime){
        .flags = flags, .dummy = flags_is(flags, "load-format", "dummy"), .started_at = now, .lap_at = now};
    return speculation_read(&runtime->speculation, flags, error) &&
           parallel_place(&runtime->place, flags, error);
}

bool runtime_open(Runtime *runtime, const Flags *flags, Error *error) {
    if (!read_flags(runtime, flags, error)) return false;
    /* A machine's first rank joins only after its downloads and checks. The others join at once, so that rank
     * 0 hears of whatever befalls them. */
    if (runtime->place.local_rank > 0) runtime->ranks = parallel_join(runtime->place, flags);
    if (!device_open(&runtime->device, flags, runtime->place, error)) return false;
    const Backend *backend = runtime->device.backend;
    if (!parallel_check_devices(runtime->place, backend->device_count, flags, error)) return false;
    log_info("nibble %s on %s", NIBBLE_VERSION, backend->device);
    runtime_lap(runtime, "device");
    if (!tier_flags_check(runtime, error) || !open_checkpoint(runtime, error) ||
        !offload_flags_check(runtime, error))
        return false;
    if (runtime->place.ranks > 1)
        runtime->rank_settings =
            parallel_settings(flags, &runtime->speculation, backend, model_info(runtime->model));
    return true;
}

/* Returns whether rank 0 keeps the MTP layer. */
static bool link_ranks(Runtime *runtime) {
    Backend *backend = runtime->device.backend;
    Place place = runtime->place;
    log_info("This is rank %d of %d, with %d on each machine; sizes below are one rank's", place.rank,
             place.ranks, place.local_ranks);
    if (!runtime->ranks) runtime->ranks = parallel_join(place, runtime->flags);
    LinkSurvey survey = {.hidden = model_program(runtime->model)->hidden};
    ranks_link(runtime->ranks, backend, runtime->rank_settings, &survey);
    for (char *rest = survey.report.data, *line; (line = strsep(&rest, "\n")) && *line;) log_info("%s", line);
    buffer_free(&survey.report);
    bool mtp = ranks_decide(runtime->ranks, runtime->speculation.mtp);
    runtime_lap(runtime, "ranks");
    return mtp;
}

bool runtime_follow(const Flags *flags, Error *error) {
    Runtime runtime;
    bool ok = runtime_open(&runtime, flags, error);
    if (ok && !link_ranks(&runtime)) ok = drop_mtp(&runtime, error);
    ok = ok && tier_flags_apply(&runtime, error);
    if (ok) {
        ranks_follow(runtime.ranks, runtime.device.backend,
                     (Holding){model_program(runtime.model), device_memory_share(&runtime.device, flags),
                               (size_t)flags_int(flags, "kv-cache-memory-bytes")});
        log_info("Rank 0 has stopped");
    }
    runtime_close(&runtime, ok ? NULL : error);
    return ok;
}

static void log_plan(const Runtime *runtime) {
    const Plan *plan = &runtime->plan;
    log_info("Memory: weights %s, scratch %s, cache %s", spell_bytes(plan->weight_bytes).text,
             spell_bytes(plan->scratch_bytes).text,
             spell_bytes(plan->page_bytes * (size_t)plan->page_count).text);
    offload_flags_log(runtime);
    int64_t tokens = engine_capacity(plan, model_program(runtime->model)).tokens;
    log_info("Cache: %zu bytes per token, capacity %" PRId64 " tokens, %.2f times the longest sequence",
             runtime_cache_bytes(runtime, 1), tokens, (double)tokens / plan->limits.max_len);
    if (plan->snapshot_pages)
        log_info("Recurrent state: %s for %d sequences; a snapshot takes as much of the cache as %d tokens",
                 spell_bytes(plan->state_bytes).text, plan->limits.max_slots,
                 plan->snapshot_pages * plan->page_tokens);
    tier_flags_log(runtime);
    if (plan->limits.fp8.codes) log_info("Activations: 8 bits in long prompts, where the weights suit them");
    log_info("Limits: %d tokens in a sequence, %d sequences at once, %d tokens in a step",
             plan->limits.max_len, plan->limits.max_slots, plan->limits.max_rows);
}

/* The plan is for the model's whole length, so it can serve any shorter one. */
static void shorten_to_fit(Runtime *runtime) {
    Limits *limits = &runtime->plan.limits;
    int longest = engine_capacity(&runtime->plan, model_program(runtime->model)).longest;
    if (flags_int(runtime->flags, "max-model-len") != -1 || longest < 2 || longest >= limits->max_len) return;
    log_info("--max-model-len auto: %d of the model's %d tokens fit", longest, limits->max_len);
    limits->max_len = longest;
}

bool runtime_plan(Runtime *runtime, Error *error) {
    LoadOptions options = {.max_top = (int)flags_int(runtime->flags, "max-logprobs")};
    Limits limits;
    bool fits;
    if (!offload_flags_check(runtime, error) || !settle_plan(runtime, &options, &limits, &fits, error) ||
        !runtime->plan.page_count)
        return false;
    shorten_to_fit(runtime);
    fits = fits && tier_flags_plan(runtime, error);
    log_plan(runtime);
    return fits;
}

bool runtime_open_model(Runtime *runtime, const Flags *flags, Error *error) {
    if (!read_flags(runtime, flags, error)) return false;
    runtime->place.rank = 0; /* no other has a larger share */
    runtime->no_download = true;
    return open_checkpoint(runtime, error);
}

bool runtime_dry_run(const Flags *flags, Error *error) {
    Runtime runtime;
    Device *device = &runtime.device;
    bool ok =
        runtime_open_model(&runtime, flags, error) &&
        device_open_for_planning(device, flags, (size_t)flags_int(flags, "dry-run"), runtime.place, error);
    if (ok && device->gpu)
        log_info("Dry run: the plan for one rank, on %s %s of %s",
                 device->backend ? "this machine's" : "an idle", device->card.name,
                 spell_bytes(device->card.total_bytes).text);
    ok = ok && runtime_plan(&runtime, error);
    runtime_close(&runtime, NULL);
    return ok;
}

/* In prefill, a GPU gets through about fifty rows in the time that it takes to read one row's weights. */
static double guess_row_seconds(const Runtime *runtime) {
    enum { ROWS_PER_READ = 50 };
    if (!runtime->device.gpu) return 0;
    double bytes = (double)program_bytes_per_token(model_program(runtime->model));
    return bytes / runtime->device.card.bandwidth / ROWS_PER_READ;
}

bool runtime_load(Runtime *runtime, const LoadOptions *options, Error *error) {
    const Flags *flags = runtime->flags;
    Limits limits;
    bool fits;
    if (!settle_plan(runtime, options, &limits, &fits, error)) return false;

    /* A CPU's plan counts on all ranks being on this machine, so loading has the last word. */
    if (runtime->device.gpu && !fits) return false;
    if (runtime->device.gpu) limits = runtime->plan.limits;
    const Program *program = model_program(runtime->model);
    slow_paths_warn(program, &runtime->device);
    runtime_lap(runtime, "plan");
    if (runtime->place.ranks > 1) link_ranks(runtime);
    if (!tier_flags_apply(runtime, error)) return false;
    if (runtime->place.ranks > 1)
        runtime->device.backend = ranks_lead(runtime->ranks, runtime->device.backend);
    Backend *backend = runtime->device.backend;
    if (!backend->load(backend, program, &limits, &runtime->plan, error)) return false;
    model_evict_pages(runtime->model);
    runtime_lap(runtime, "weights");

    /* Once the engine runs, the back end is its alone. */
    if (options->measure_bandwidth) {
        runtime->bandwidth = backend->read_bandwidth(backend);
        runtime_lap(runtime, "bandwidth");
    }

    if (!options->needed_len) shorten_to_fit(runtime);
    log_plan(runtime);

    EngineOptions engine = {.backend = backend,
                            .plan = &runtime->plan,
                            .program = program,
                            .by_priority = options->by_priority,
                            .long_prefill_threshold = (int)flags_int(flags, "long-prefill-token-threshold"),
                            .row_seconds = guess_row_seconds(runtime)};
    runtime->engine_options = engine;
    bool ok = runtime_start_engine(runtime, error);
    runtime_lap(runtime, "engine");
    return ok;
}

bool runtime_start_engine(Runtime *runtime, Error *error) {
    runtime->engine = engine_open(&runtime->engine_options, error);
    return runtime->engine != NULL;
}

void runtime_stop_engine(Runtime *runtime) {
    engine_close(runtime->engine);
    runtime->engine = NULL;
}

void runtime_close(Runtime *runtime, const Error *failure) {
    if (failure && runtime->ranks) ranks_abandon(runtime->ranks, failure);
    runtime_stop_engine(runtime);
    if (runtime->device.backend) runtime->device.backend->close(runtime->device.backend);
    ranks_close(runtime->ranks);
    json_decref(runtime->rank_settings);
    model_close(runtime->model);
    free(runtime->folder);
    free(runtime->mtp_folder);
    buffer_free(&runtime->laps);
}

/* Sparse attention reads all pooled keys, but only the chosen latents. */
static size_t values_read(const Program *program, const Op *op, int context) {
    if (op->kind != OP_GQA && op->kind != OP_MLA) return 0;
    int window = program_window(program, op);
    size_t values = (size_t)(window ? MIN(window, context) : context) * program->cache_width;
    if (op->kind != OP_MLA || !op->mla.indexer) return values;
    return values - (size_t)(context - indexer_visible(op->mla.indexer, context - 1)) * op->mla.latent_dim;
}

size_t runtime_cache_bytes(const Runtime *runtime, int context) {
    const Program *program = model_program(runtime->model);
    size_t values = 0;
    for (int layer = 0; layer < program_layers(program); layer++)
        values += values_read(program, program_layer(program, layer), context);
    size_t page_values = (size_t)runtime->plan.page_tokens * program->cache_layers * program->cache_width;
    return values * runtime->plan.page_bytes / page_values;
}
