#include "cli/runtime/sizing.h"

#include <string.h>

#include "backend/fp8_inputs.h"
#include "base/log.h"
#include "base/memory.h"

/* A CPU gains nothing from larger steps, and every running stream waits for a step to end. */
enum { GPU_SLOTS = 256, GPU_ROWS = 8192, CPU_SLOTS = 16, CPU_ROWS = 512 };

/* With offloaded experts, many streams would miss most of them, and a chunk costs much whatever its size.
 * fit.c lowers the rows to what pays. */
enum { OFFLOADED_SLOTS = 16, OFFLOADED_ROWS = 32768 };

static bool choose_length(const Runtime *runtime, const LoadOptions *options, Limits *limits, Error *error) {
    int allowed = model_info(runtime->model)->max_len,
        given = (int)flags_int(runtime->flags, "max-model-len");
    limits->max_len = given > 0 ? given : options->needed_len ? options->needed_len : allowed;
    if (limits->max_len < options->needed_len)
        return error_set(error, "sequences of %d tokens are asked for, but --max-model-len is %d",
                         options->needed_len, given);
    if (limits->max_len <= allowed) return true;

    const char *permission = getenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN");
    if (!permission || strcmp(permission, "1") != 0)
        return error_set(
            error,
            "%s %d is more than the %d tokens that the model's config.json allows; lower it, or set "
            "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 and expect poor output past that length",
            given > 0 ? "--max-model-len" : "a length of", limits->max_len, allowed);
    log_warning("Sequences may reach %d tokens, though the model is made for %d", limits->max_len, allowed);
    return true;
}

static bool choose_batch(const Runtime *runtime, const LoadOptions *options, Limits *limits, Error *error) {
    bool gpu = runtime->device.gpu;
    int slots = (int)flags_int(runtime->flags, "max-num-seqs");
    int rows = (int)flags_int(runtime->flags, "max-num-batched-tokens"),
        rows_each = limits->varies_depth ? 1 : limits->drafts + 1;
    if (rows && rows < rows_each)
        return error_set(error,
                         "--max-num-batched-tokens is %d, but a token and its drafts need %d; raise it", rows,
                         rows_each);
    if (!slots) slots = options->max_slots;
    if (slots * rows_each > rows && rows)
        log_warning("Running %d sequences at once, not %d: each needs %d of --max-num-batched-tokens",
                    rows / rows_each, slots, rows_each);
    if (!slots && limits->offload.host_bytes) slots = OFFLOADED_SLOTS;
    if (!slots) slots = gpu ? GPU_SLOTS : CPU_SLOTS;
    int usual_rows = gpu ? GPU_ROWS : limits->fp8.codes ? FP8_INPUT_PROMPT_ROWS : CPU_ROWS;
    if (limits->offload.host_bytes) usual_rows = MAX(usual_rows, MIN(OFFLOADED_ROWS, limits->max_len));
    limits->max_rows = rows ? rows : MAX(slots * rows_each, usual_rows);
    if (limits->fp8.codes && limits->max_rows < FP8_INPUT_PROMPT_ROWS) {
        log_warning("Keeping 16-bit activations: 8 bits need a --max-num-batched-tokens of %d or more",
                    FP8_INPUT_PROMPT_ROWS);
        limits->fp8.codes = 0;
    }
    limits->max_slots = MIN(slots, limits->max_rows / rows_each);
    return true;
}

CacheType sizing_cache_type(const Flags *flags) {
    if (flags_is(flags, "kv-cache-dtype", "fp8") || flags_is(flags, "kv-cache-dtype", "fp8_e4m3"))
        return CACHE_FP8;
    return flags_is(flags, "kv-cache-dtype", cache_type_name(CACHE_INT8)) ? CACHE_INT8 : CACHE_WIDE;
}

/* The CPU rounds only when told to: it gains no speed by that, and serves as the reference. */
bool sizing_fp8_scope(const Flags *flags, const Device *device, const Model *model, Fp8Scope *scope,
                      Error *error) {
    bool asked = flags_is(flags, "quantize-activations", "8");
    bool by_default = flags_is(flags, "quantize-activations", "auto") && device->gpu &&
                      gpu_gains_from_fp8(&device->card) && !device_invariant(flags);
    unsigned wanted = asked ? FP8_INPUT_CODES : by_default ? model_info(model)->narrow_input_codes : 0;
    *scope = (Fp8Scope){.codes = wanted & FP8_INPUT_CODES,
                        .group = device->gpu ? gpu_fp8_group(&device->card) : FP8_INPUT_LEAST_GROUP};
    if (asked && device_invariant(flags))
        return error_set(error,
                         "--quantize-activations 8 rounds only in long steps, so results would depend on the "
                         "batch; drop it or --batch-invariant");
    if (asked && device->gpu && !device->card.fp8)
        return error_set(
            error,
            "--quantize-activations 8 needs a GPU and a build for compute capability 8.9 or newer, "
            "and the %s has %d.%d; drop the flag%s",
            device->card.name, device->card.compute_capability / 10, device->card.compute_capability % 10,
            device->card.compute_capability == 89 ? ", or build with CUDA_ARCHS=89" : "");
    return true;
}

void sizing_set_drafts(const Speculation *speculation, const LoadOptions *options, Limits *limits) {
    DraftRules *rules = &limits->draft_rules;
    limits->drafts = speculation->drafts;
    limits->varies_depth = speculation->varies_depth;
    *rules = speculation->rules;
    if (options->always_draft && !speculation->varies_depth) rules->ngram_min = 0;
    if (!speculation->rules.forces) return;

    /* The rates are those of one source of drafts, which always has some. */
    rules->by_length = false;
    rules->ngram_min = speculation->mtp ? rules->ngram_max + 1 : 0;
}

bool sizing_choose(const Runtime *runtime, const LoadOptions *options, Limits *limits, Error *error) {
    const Flags *flags = runtime->flags;
    *limits = (Limits){.max_top = MIN(options->max_top, model_program(runtime->model)->vocab),
                       .memory_share = device_memory_share(&runtime->device, flags),
                       .cache_bytes = (size_t)flags_int(flags, "kv-cache-memory-bytes"),
                       .no_prefix_cache = options->no_prefix_cache};
    limits->cache_type = sizing_cache_type(flags);
    limits->offload = (OffloadLimits){.host_bytes = runtime->offloaded_bytes,
                                      .pool_bytes = (size_t)flags_int(flags, "offloaded-expert-pool-bytes")};
    if (!sizing_fp8_scope(flags, &runtime->device, runtime->model, &limits->fp8, error)) return false;
    if (!choose_length(runtime, options, limits, error)) return false;
    sizing_set_drafts(&runtime->speculation, options, limits);
    return choose_batch(runtime, options, limits, error);
}
