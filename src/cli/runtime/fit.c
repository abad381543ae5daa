#include "cli/runtime/fit.h"

#include <math.h>

#include "backend/cuda/plan/cache_size.h"
#include "base/buffer.h"
#include "base/region.h"
#include "engine/engine.h"

/* Scratch may take this share of what the weights leave. The smallest limits still serve a few agents well.
 */
static const double MAX_SCRATCH_SHARE = 1.0 / 7;
enum { LEAST_SLOTS = 16, LEAST_ROWS = 2048 };

/* Each chunk of a prompt waits for all the offloaded experts that are not on the GPU. */
enum { LEAST_OFFLOADED_ROWS = 8192 };

/* Recurrent state may take this share of what the weights leave. A slot of it is as large as the cache of
 * thousands of tokens. */
static const double MAX_STATE_SHARE = 1.0 / 5;
enum { LEAST_RECURRENT_SLOTS = 4 };

/* More would leave the driver and the display too little. */
static const double MAX_ADVISED_SHARE = 0.97;

/* Of a card, with the default share: what weights can take and still leave a useful cache. */
static const double MAX_WEIGHT_SHARE = 0.85;

static bool plan_sizes(const FitOptions *options, const Limits *limits, Plan *plan, Error *error) {
    GpuPlanOptions wanted = {.program = options->program, .gpu = options->gpu, .limits = limits};
    if (!gpu_plan_sizes(&wanted, plan, NULL, error)) return false;
    plan->limits.offload.cache_pages = engine_sequence_pages(plan, options->program);
    return true;
}

static bool state_is_modest(const Gpu *gpu, const Plan *plan) {
    double left = (double)gpu_budget_bytes(gpu, &plan->limits) - (double)plan->weight_bytes -
                  (double)plan->limits.cache_bytes;
    return !plan->state_bytes || (double)plan->state_bytes <= MAX_STATE_SHARE * left;
}

/* Halves the slots. False if they are as few as they may be. */
static bool lower_recurrent_slots(const FitOptions *options, Limits *limits) {
    if (!options->may_lower_slots || limits->max_slots <= LEAST_RECURRENT_SLOTS) return false;
    limits->max_slots = MAX(LEAST_RECURRENT_SLOTS, limits->max_slots / 2);
    return true;
}

static bool scratch_is_modest(const Gpu *gpu, const Plan *plan) {
    const Limits *limits = &plan->limits;
    double left = (double)gpu_budget_bytes(gpu, limits) - (double)plan->weight_bytes;
    if (limits->cache_bytes)
        return (double)(plan->scratch_bytes + plan->state_bytes + limits->cache_bytes) <= left;
    return (double)plan->scratch_bytes <= MAX_SCRATCH_SHARE * left;
}

/* A quarter of the slots and half the rows. False if both are as low as they may go. */
static bool lower_limits(const FitOptions *options, Limits *limits) {
    Limits before = *limits;
    if (options->may_lower_slots)
        limits->max_slots = MIN(limits->max_slots, MAX(LEAST_SLOTS, limits->max_slots / 4));
    int least_rows =
        MAX(limits->offload.host_bytes ? LEAST_OFFLOADED_ROWS : LEAST_ROWS, limits_decode_rows(limits));
    if (options->may_lower_rows)
        limits->max_rows = MIN(limits->max_rows, MAX(least_rows, limits->max_rows / 2));
    return limits->max_slots < before.max_slots || limits->max_rows < before.max_rows;
}

/* Gives the plan its KV cache. Returns the most tokens of one request that then fit, or 0. */
static int size_cache(const FitOptions *options, Plan *plan) {
    Error unused;
    if (!gpu_size_cache(plan, options->program->cache_groups, options->gpu, &unused)) return 0;
    return MIN(engine_capacity(plan, options->program).longest, plan->limits.max_len);
}

static int longest_context(const FitOptions *options, const Limits *limits) {
    Plan plan;
    Error unused;
    return plan_sizes(options, limits, &plan, &unused) ? size_cache(options, &plan) : 0;
}

/* Defaults give way to a context length that the user asked for. */
static bool suits(const FitOptions *options, Plan plan) {
    if (!scratch_is_modest(options->gpu, &plan)) return false;
    int longest = size_cache(options, &plan);
    /* Once half the rows would hide the streaming of experts, their scratch is better spent on the pool. */
    if (plan.offload.layers && plan.limits.max_rows >= 2 * pass_rows_per_stream(&plan.time.model))
        return false;
    return options->may_shorten || longest == plan.limits.max_len;
}

/* Changes that are tried one on top of the other, the most harmless first. */
typedef struct {
    const FitOptions *options;
    Limits limits;
    int longest;
    Buffer flags, text;
} Advice;

static void try_change(Advice *advice, Limits changed, const char *flags) {
    if (advice->longest >= changed.max_len) return;
    int longest = longest_context(advice->options, &changed);
    if (longest && longest <= advice->longest) return;
    advice->limits = changed;
    advice->longest = longest;
    buffer_printf(&advice->flags, " %s", flags);
    if (!longest) return;
    buffer_printf(&advice->text, ". %s %d tokens fit with%s", longest < changed.max_len ? "Up to" : "All",
                  longest, advice->flags.data);
}

static void advise_on_settings(Advice *advice) {
    const Gpu *gpu = advice->options->gpu;
    Limits changed = advice->limits;
    changed.memory_share = MAX_ADVISED_SHARE;
    if (!gpu->unified_memory && gpu_budget_bytes(gpu, &changed) > gpu_budget_bytes(gpu, &advice->limits))
        try_change(advice, changed, "--gpu-memory-utilization 0.97");

    changed = advice->limits;
    changed.max_slots = advice->options->program->state_values ? LEAST_RECURRENT_SLOTS : LEAST_SLOTS;
    changed.max_rows = LEAST_ROWS;
    char flags[64];
    snprintf(flags, sizeof flags, "--max-num-seqs %d --max-num-batched-tokens %d", changed.max_slots,
             LEAST_ROWS);
    if (advice->limits.max_slots > changed.max_slots || advice->limits.max_rows > LEAST_ROWS)
        try_change(advice, changed, flags);

    changed = advice->limits;
    changed.cache_type = CACHE_FP8;
    if (advice->limits.cache_type == CACHE_WIDE) try_change(advice, changed, "--kv-cache-dtype fp8");
}

/* Ranks divide nearly all weights. */
static void advise_on_ranks(Advice *advice, const Plan *plan) {
    const Gpu *gpu = advice->options->gpu;
    int ranks = advice->options->program->ranks;
    double weights = (double)(plan->weight_bytes + plan->offload.host_bytes), all_weights = weights * ranks;
    double room = MAX_WEIGHT_SHARE * (double)gpu->total_bytes;
    if (weights <= room) {
        buffer_printf(&advice->text, "; stop other programs on it");
        return;
    }
    while (all_weights / ranks > room) ranks *= 2;
    buffer_printf(&advice->text,
                  "; the weights need %d such GPUs (--tensor-parallel-size %d), or a smaller checkpoint",
                  ranks, ranks);
}

static void advise_on_offload(Advice *advice, const Plan *plan) {
    const FitOptions *options = advice->options;
    Limits limits = plan->limits;
    limits.offload.host_bytes = offload_expert_bytes(options->program);
    if (options->gpu->unified_memory || limits.offload.host_bytes <= plan->offload.host_bytes) return;
    if (options->may_lower_rows) limits.max_rows = MAX(limits.max_rows, LEAST_OFFLOADED_ROWS);
    Plan offloaded;
    int longest = plan_sizes(options, &limits, &offloaded, &(Error){0}) ? size_cache(options, &offloaded) : 0;
    if (!longest) return;
    buffer_printf(
        &advice->text,
        ". With --cpu-offload-gb %s and %.0f GiB of host memory for each GPU's experts, %s%d tokens fit, and "
        "one stream is projected at %.0f tokens/s",
        plan->offload.layers ? "raised" : "auto", ceil(gibibytes(offloaded.offload.host_bytes)),
        longest < limits.max_len ? "up to " : "all ", longest, 1 / pass_seconds(&offloaded.time.model, 1, 0));
}

static void add_advice(const FitOptions *options, const Plan *plan, Error *error) {
    Advice advice = {
        .options = options, .limits = plan->limits, .longest = longest_context(options, &plan->limits)};
    if (plan->limits.cache_bytes) {
        advice.limits.cache_bytes = 0;
        advice.longest = longest_context(options, &advice.limits);
        if (advice.longest)
            buffer_printf(&advice.text, ". Without --kv-cache-memory-bytes, %d tokens fit", advice.longest);
    } else {
        advise_on_settings(&advice);
    }
    if (!advice.longest) advise_on_ranks(&advice, plan);
    if (!advice.longest || (plan->offload.layers && advice.longest < plan->limits.max_len))
        advise_on_offload(&advice, plan);
    Error cause = *error;
    error_format(error, "%s%s", cause.message, buffer_text(&advice.text));
    buffer_free(&advice.flags);
    buffer_free(&advice.text);
}

bool fit_to_gpu(const FitOptions *options, Limits limits, Plan *plan, Error *error) {
    *plan = (Plan){0};
    do {
        if (!plan_sizes(options, &limits, plan, error)) return false;
    } while ((!state_is_modest(options->gpu, plan) && lower_recurrent_slots(options, &limits)) ||
             (!suits(options, *plan) && lower_limits(options, &limits)));

    const Program *program = options->program;
    if (gpu_size_cache(plan, program->cache_groups, options->gpu, error)) {
        if (options->may_shorten && engine_capacity(plan, program).longest >= 2) return true;
        if (engine_fits(plan, program, error)) return true;
    }
    add_advice(options, plan, error);
    return false;
}
