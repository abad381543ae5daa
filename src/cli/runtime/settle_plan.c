#include "cli/runtime/settle_plan.h"

#include "base/log.h"
#include "cli/runtime/fit.h"
#include "cli/runtime/offload_flags.h"
#include "cli/runtime/open_checkpoint.h"
#include "cli/runtime/sizing.h"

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
    if (!speculation->given && options->drafts_only_if_given) {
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
bool settle_plan(Runtime *runtime, const LoadOptions *options, Limits *limits, bool *fits, Error *error) {
    Speculation wanted = runtime->speculation;
    runtime->offloaded_bytes = offload_flags_given_bytes(runtime);
    if (!settle_drafts(runtime, options, limits, fits, error)) return false;
    if (*fits || !offload_flags_auto_bytes(runtime)) return true;
    runtime->offloaded_bytes = offload_flags_auto_bytes(runtime);
    bool lost_mtp = wanted.mtp && !runtime->speculation.mtp;
    runtime->speculation = wanted;
    return (!lost_mtp || read_model(runtime, error)) && settle_drafts(runtime, options, limits, fits, error);
}
