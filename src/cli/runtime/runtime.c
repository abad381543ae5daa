#include "cli/runtime/runtime.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/hub.h"
#include "checkpoint/weight_map.h"
#include "cli/runtime/fit.h"
#include "cli/runtime/offload_flags.h"
#include "cli/runtime/sizing.h"
#include "cli/runtime/slow_paths.h"
#include "cli/runtime/spell_bytes.h"
#include "cli/runtime/tier_flags.h"
#include "model/inventory.h"

/* Whether a GPU drafts when no flag speaks of drafts. */
static const bool GPU_DRAFTS_BY_DEFAULT = true;

/* With --max-model-len auto, the MTP layer may take this share of the context. */
static const double MTP_SHARE_OF_CONTEXT = 0.1;

static void log_speculation(const Runtime *runtime) {
    const Speculation *speculation = &runtime->speculation;
    const Program *program = model_program(runtime->model);
    if (!speculation->drafts) return;
    Buffer line = {0};
    buffer_printf(&line, "%s%d a step", speculation->varies_depth ? "up to " : "", speculation->drafts);
    if (speculation->mtp) {
        const Matrix *head = program->draft_ops[program->draft_op_count - 1].head.matrix;
        buffer_printf(&line, ", from the MTP layer of %s and a head of %d bits",
                      runtime->mtp_folder ? runtime->mtp_folder : runtime->folder,
                      code_bits(head->format.code));
    }
    if (!speculation->mtp || speculation->varies_depth)
        buffer_printf(&line, ", %sby looking up the last %d to %d tokens", speculation->mtp ? "and " : "",
                      speculation->rules.ngram_min, speculation->rules.ngram_max);
    log_info("Drafts: %s", line.data);
    buffer_free(&line);
    if (speculation->mtp) log_info("MTP formats: %s", model_info(runtime->model)->mtp_formats);
    if (speculation->rules.forces)
        log_warning("Acceptance is forced (synthetic_acceptance_rates): speeds are projections");
}

static bool find_mtp(Runtime *runtime, Error *error) {
    if (!runtime->speculation.model) return true;
    HubOptions hub = {.model = runtime->speculation.model,
                      .revision = runtime->speculation.revision,
                      .download_dir = flags_text(runtime->flags, "download-dir"),
                      .token = flags_text(runtime->flags, "hf-token"),
                      .skip_weights = runtime->dummy || runtime->no_download,
                      .only_mtp = true};
    runtime->mtp_folder = hub_resolve(&hub, error);
    return runtime->mtp_folder || error_wrap(error, "--speculative-config.model");
}

/* vLLM would round a 16-bit checkpoint to this format. To pass that over would double the weights' memory. */
static bool check_quantization(const Flags *flags, const ModelInfo *info, Error *error) {
    const char *method = flags_text(flags, "quantization");
    bool rounds =
        method && (strcmp(method, "fp8") == 0 || strncmp(method, "modelopt", strlen("modelopt")) == 0);
    return !rounds || info->quantized ||
           error_set(error,
                     "--quantization is %s, but the checkpoint is not quantized; use --quantize-on-load 8 to "
                     "round it as it loads, or a checkpoint in that format",
                     method);
}

/* In place of any that is open. */
static bool read_model(Runtime *runtime, Error *error) {
    const Flags *flags = runtime->flags;
    json_t *overrides = flags_json(flags, "hf-overrides");
    char *overrides_text = overrides ? json_dumps(overrides, JSON_COMPACT) : NULL;
    ModelOptions options = {
        .folder = runtime->folder,
        .dummy = runtime->dummy,
        .seed = (uint64_t)flags_int(flags, "seed"),
        .quantize_bits = flags_is(flags, "quantize-on-load", "4")   ? 4
                         : flags_is(flags, "quantize-on-load", "8") ? 8
                                                                    : 0,
        .hf_overrides = overrides_text,
        .evict_pages = runtime->device.gpu && runtime->device.card.unified_memory,
        .mtp = runtime->speculation.mtp,
        .mtp_if_present = runtime->speculation.gives_way,
        .mtp_folder = runtime->mtp_folder,
        .draft_head_bits = runtime->speculation.head_bits,
        .shard = {.rank = runtime->place.rank,
                  .ranks = (int)flags_int(flags, "tensor-parallel-size"),
                  .whole_experts = flags_bool(flags, "enable-expert-parallel"),
                  .splits_cache = flags_int(flags, "decode-context-parallel-size") > 1},
        .fingerprint = runtime->place.ranks > 1 || tier_flags_want_disk(flags),
    };
    model_close(runtime->model);
    runtime->model = model_open(&options, error);
    free(overrides_text);
    if (runtime->model) runtime->speculation.mtp = model_program(runtime->model)->draft_op_count > 0;
    return runtime->model != NULL;
}

static bool drop_mtp(Runtime *runtime, Error *error) {
    if (!runtime->speculation.mtp) return true;
    runtime->speculation.mtp = false;
    return read_model(runtime, error);
}

static bool open_model(Runtime *runtime, Error *error) {
    if (!read_model(runtime, error)) {
        Error cause = *error;
        if (!runtime->speculation.gives_way || !drop_mtp(runtime, error)) return false;
        log_warning("Drafting by lookup alone: %s", cause.message);
    }
    if (!check_quantization(runtime->flags, model_info(runtime->model), error)) return false;

    const ModelInfo *info = model_info(runtime->model);
    log_info("Model: %s from %s", info->family, runtime->folder);
    log_info("Formats: %s", info->formats);
    if (runtime->dummy && !runtime->no_download)
        log_warning("The weights are synthetic (--load-format dummy): replies mean nothing");
    return true;
}

static bool read_flags(Runtime *runtime, const Flags *flags, Error *error) {
    double now = clock_seconds();
    *runtime = (Runtime){
        .flags = flags, .dummy = flags_is(flags, "load-format", "dummy"), .started_at = now, .lap_at = now};
    return speculation_read(&runtime->speculation, flags, error) &&
           parallel_place(&runtime->place, flags, error);
}

static void do_without_absent_weights(Runtime *runtime) {
    const char *folders[] = {runtime->folder, runtime->mtp_folder};
    for (size_t i = 0; i < COUNT_OF(folders) && folders[i] && !runtime->dummy; i++) {
        runtime->dummy = !weight_files_present(folders[i]);
        if (runtime->dummy)
            log_warning(
                "%s lacks some or all of its weights, so random ones in the formats of config.json stand in",
                folders[i]);
    }
}

static bool open_checkpoint(Runtime *runtime, Error *error) {
    const Flags *flags = runtime->flags;
    HubOptions hub = {.model = flags_text(flags, "model"),
                      .revision = flags_text(flags, "revision"),
                      .download_dir = flags_text(flags, "download-dir"),
                      .token = flags_text(flags, "hf-token"),
                      .skip_weights = runtime->dummy || runtime->no_download};
    runtime->folder = hub_resolve(&hub, error);
    if (!runtime->folder || !find_mtp(runtime, error)) return false;
    if (runtime->no_download && !runtime->dummy) do_without_absent_weights(runtime);
    runtime_lap(runtime, "files");

    if (!open_model(runtime, error)) return false;
    runtime_lap(runtime, "checks");
    return true;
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
    if (plan->limits.fp8_group)
        log_info("Activations: 8 bits in prefill, for INT4 and FP8 weights in groups of %d or more",
                 plan->limits.fp8_group);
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

static bool may_shorten(const Runtime *runtime, const LoadOptions *options) {
    return !options->needed_len && flags_int(runtime->flags, "max-model-len") == -1;
}

/* On a GPU, the plan may get lower limits. */
static bool plan_to_fit(Runtime *runtime, const LoadOptions *options, const Limits *limits, Error *error) {
    const Flags *flags = runtime->flags;
    const Program *program = model_program(runtime->model);
    FitOptions fit = {.program = program,
                      .gpu = &runtime->device.card,
                      .may_lower_slots = !flags_given(flags, "max-num-seqs") && !options->max_slots,
                      .may_lower_rows = !flags_given(flags, "max-num-batched-tokens"),
                      .may_shorten = may_shorten(runtime, options)};
    if (runtime->device.gpu) return fit_to_gpu(&fit, *limits, &runtime->plan, error);
    Backend *cpu = runtime->device.backend;
    if (!cpu->plan(cpu, program, limits, &runtime->plan, error)) return false;
    return (fit.may_shorten && engine_capacity(&runtime->plan, program).longest >= 2) ||
           engine_fits(&runtime->plan, program, error);
}

/* It takes its weights from the cache, and its part of each token's. */
static bool mtp_shortens_much(const Runtime *runtime) {
    const Plan *plan = &runtime->plan;
    const Program *program = model_program(runtime->model);
    if (engine_capacity(plan, program).longest >= plan->limits.max_len) return false;
    WeightSizes sizes = program_weight_sizes(program->draft_ops, program->draft_op_count);
    double weights = plan->limits.cache_bytes ? 0 : (double)(sizes.dense_bytes + sizes.routed_bytes);
    double cache = (double)plan->page_bytes * plan->page_count;
    return weights / cache + 1.0 / (program->cache_groups * program->cache_layers) > MTP_SHARE_OF_CONTEXT;
}

static bool plan_drafts(Runtime *runtime, const LoadOptions *options, Limits *limits, Error *error) {
    sizing_set_drafts(&runtime->speculation, options, limits);
    return plan_to_fit(runtime, options, limits, error);
}

/* Lookup takes a little scratch. If the context does not fit without it either, the advice allows for it. */
static bool fits_without_drafts(Runtime *runtime, const LoadOptions *options, Limits *limits, Error *error) {
    Speculation lookup = runtime->speculation;
    runtime->speculation = (Speculation){0};
    if (plan_drafts(runtime, options, limits, &(Error){0})) {
        log_warning("Not drafting, to make room. With drafts, %s", error->message);
        return true;
    }
    runtime->speculation = lookup;
    return plan_drafts(runtime, options, limits, error);
}

/* Plans with all the drafts that leave room for the context. *fits is false if it does not fit even so. */
static bool settle_drafts(Runtime *runtime, const LoadOptions *options, Limits *limits, bool *fits,
                          Error *error) {
    Speculation *speculation = &runtime->speculation;
    bool is_default = !options->drafts_only_if_given && (!runtime->device.gpu || GPU_DRAFTS_BY_DEFAULT);
    if (!speculation->given && !is_default) {
        if (!drop_mtp(runtime, error)) return false;
        *speculation = (Speculation){0};
    }
    if (!sizing_choose(runtime, options, limits, error)) return false;
    *fits = plan_to_fit(runtime, options, limits, error);
    if (speculation->gives_way && speculation->mtp && (!*fits || mtp_shortens_much(runtime))) {
        Error cause = *fits ? (Error){"--max-model-len auto would find a much shorter context"} : *error;
        if (!drop_mtp(runtime, error)) return false;
        *fits = plan_drafts(runtime, options, limits, error);
        if (*fits)
            log_warning("Drafting by lookup alone, to make room. With the MTP layer, %s", cause.message);
    }
    if (speculation->gives_way && !*fits) *fits = fits_without_drafts(runtime, options, limits, error);
    if (*fits) log_speculation(runtime);
    return true;
}

/* --cpu-offload-gb auto is the last resort: even a model without drafts is faster on the GPU alone. */
static bool settle_plan(Runtime *runtime, const LoadOptions *options, Limits *limits, bool *fits,
                        Error *error) {
    Speculation wanted = runtime->speculation;
    runtime->offloaded_bytes = offload_flags_given_bytes(runtime);
    if (!settle_drafts(runtime, options, limits, fits, error)) return false;
    if (*fits || !offload_flags_auto_bytes(runtime)) return true;
    runtime->offloaded_bytes = offload_flags_auto_bytes(runtime);
    bool lost_mtp = wanted.mtp && !runtime->speculation.mtp;
    runtime->speculation = wanted;
    return (!lost_mtp || read_model(runtime, error)) && settle_drafts(runtime, options, limits, fits, error);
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
                            .no_prefix_cache = options->no_prefix_cache,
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

void runtime_lap(Runtime *runtime, const char *name) {
    double now = clock_seconds();
    buffer_printf(&runtime->laps, "%s%s %.2f", runtime->laps.size ? ", " : "", name, now - runtime->lap_at);
    runtime->lap_at = now;
}

void runtime_log_laps(const Runtime *runtime) {
    log_info("Started in %.2f s: %s", runtime->lap_at - runtime->started_at, buffer_text(&runtime->laps));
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
