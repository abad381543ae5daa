#include "cli/runtime/tier_flags.h"

#include <inttypes.h>
#include <xxhash.h>

#include "backend/tiers/tiered.h"
#include "base/json.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/memory.h"
#include "cli/runtime/sizing.h"
#include "cli/runtime/spell_bytes.h"
#include "engine/layout.h"

static const double DEFAULT_HOST_SHARE = 0.25;

/* Several servers may each count on their share. A tier that nobody asked for then leaves the machine more.
 */
static const double DEFAULT_SPARED_SHARE = 0.125;
static const size_t LEAST_SPARED_BYTES = (size_t)1 << 30;

/* Those that change what a page holds, beyond what the model's fingerprint covers. */
static const char *const IDENTITY_FLAGS[] = {"enable-expert-parallel",
                                             "decode-context-parallel-size",
                                             "quantize-on-load",
                                             "quantize-activations",
                                             "kernel",
                                             "imitate-shared-memory",
                                             "imitate-ranks"};

static bool may_have_tiers(const Flags *flags) {
    return flags_has(flags, "kv-cache-dir") && flags_bool(flags, "enable-prefix-caching");
}

/* What offloaded experts leave, once they are planned. */
static size_t free_bytes(const Runtime *runtime) {
    size_t bytes = machine_free_bytes(""),
           experts = runtime->plan.offload.host_bytes * runtime->place.local_ranks;
    return bytes - MIN(bytes, experts);
}

/* As in vLLM, a given size is for all ranks together. */
static size_t host_bytes(const Runtime *runtime) {
    const Device *device = &runtime->device;
    if (flags_given(runtime->flags, "kv-offloading-size"))
        return (size_t)(flags_real(runtime->flags, "kv-offloading-size") * 0x1p30 / runtime->place.ranks);
    if (!device->gpu || device->card.unified_memory) return 0;
    return (size_t)(DEFAULT_HOST_SHARE * (double)free_bytes(runtime) / runtime->place.local_ranks);
}

static size_t spared_bytes(const Runtime *runtime) {
    if (flags_given(runtime->flags, "kv-offloading-size") || !host_bytes(runtime)) return LEAST_SPARED_BYTES;
    return MAX(LEAST_SPARED_BYTES, (size_t)(DEFAULT_SPARED_SHARE * (double)free_bytes(runtime)));
}

static TierOptions options_of(const Runtime *runtime) {
    if (!may_have_tiers(runtime->flags)) return (TierOptions){0};
    size_t folder_bytes = (size_t)flags_int(runtime->flags, "kv-cache-dir-size");
    return (TierOptions){.host_bytes = host_bytes(runtime),
                         .spared_bytes = spared_bytes(runtime),
                         .path = flags_text(runtime->flags, "kv-cache-dir"),
                         .disk_bytes = folder_bytes / runtime->place.local_ranks,
                         .folder_bytes = folder_bytes};
}

bool tier_flags_want_disk(const Flags *flags) {
    return may_have_tiers(flags) && flags_given(flags, "kv-cache-dir");
}

bool tier_flags_check(const Runtime *runtime, Error *error) {
    TierOptions options = options_of(runtime);
    size_t wanted = options.host_bytes * runtime->place.local_ranks;
    if (wanted > free_bytes(runtime))
        return error_set(
            error,
            "--kv-offloading-size asks this machine for %s, but only %s of its memory is free%s; "
            "lower it (it counts GiB)",
            spell_bytes(wanted).text, spell_bytes(free_bytes(runtime)).text,
            runtime->plan.offload.layers ? " beside the offloaded experts" : "");
    return !options.path || runtime->no_download || disk_folder_check(options.path, error) ||
           error_wrap(error, "--kv-cache-dir %s", options.path);
}

bool tier_flags_plan(Runtime *runtime, Error *error) {
    TierOptions options = options_of(runtime);
    return tiered_plan(&options, &runtime->plan, error) && tier_flags_check(runtime, error);
}

/* Any change to a kernel may change a page's layout or its bits, so it starts with the whole program. */
static bool find_identity(const Runtime *runtime, Identity *identity, Error *error) {
    const Flags *flags = runtime->flags;
    Buffer text = {0};
    bool ok = buffer_read_file(&text, "/proc/self/exe", error);
    buffer_printf(
        &text, "\n%s\nweights %016" PRIx64 " %016" PRIx64 "\nrank %d of %d\nmtp %d cache %s invariant %d",
        runtime->device.backend->kind, model_info(runtime->model)->fingerprint,
        model_info(runtime->model)->files_hash, runtime->place.rank, runtime->place.ranks,
        runtime->speculation.mtp, cache_type_name(sizing_cache_type(flags)), device_invariant(flags));
    for (size_t i = 0; i < COUNT_OF(IDENTITY_FLAGS); i++) {
        const json_t *value = flags_json(flags, IDENTITY_FLAGS[i]);
        buffer_printf(&text, "\n%s ", IDENTITY_FLAGS[i]);
        if (value) json_write_value(&(JsonWriter){.out = &text}, NULL, value);
    }
    XXH128_hash_t hash = XXH3_128bits(text.data, text.size);
    buffer_free(&text);
    *identity = (Identity){{hash.low64, hash.high64}};
    return ok || error_wrap(error, "--kv-cache-dir needs to read this program");
}

bool tier_flags_apply(Runtime *runtime, Error *error) {
    TierOptions options = options_of(runtime);
    if (runtime->plan.offload.layers && !tier_flags_check(runtime, error)) return false;
    if (options.path && !find_identity(runtime, &options.identity, error)) return false;
    if (options.host_bytes || options.path)
        runtime->device.backend = tiered_backend_open(runtime->device.backend, &options);
    return true;
}

static int tier_pages(const Runtime *runtime, Tier tier) {
    return layout_tier_pages(&(Layout){.plan = runtime->plan}, tier);
}

size_t tier_bytes(const Runtime *runtime, Tier tier) {
    return (size_t)tier_pages(runtime, tier) * runtime->plan.page_bytes;
}

int64_t tier_tokens(const Runtime *runtime, Tier tier) {
    Plan plan = runtime->plan;
    plan.page_count = tier_pages(runtime, tier);
    return plan.page_count ? engine_capacity(&plan, model_program(runtime->model)).tokens : 0;
}

static void log_disk(const Runtime *runtime) {
    const TierPlan *tiers = &runtime->plan.tiers;
    size_t stored = 0;
    for (int page = 0; tiers->stored && page < tiers->disk_pages; page++)
        stored += tiers->stored[page].stamp > 0;
    log_info("Cache on disk: up to %s in %s, for %" PRId64 " tokens%s%s%s",
             spell_bytes(tier_bytes(runtime, TIER_DISK)).text, flags_text(runtime->flags, "kv-cache-dir"),
             tier_tokens(runtime, TIER_DISK), stored ? "; " : "",
             stored ? spell_bytes(stored * runtime->plan.page_bytes).text : "", stored ? " found there" : "");
}

void tier_flags_log(const Runtime *runtime) {
    const Flags *flags = runtime->flags;
    if (!flags_has(flags, "kv-cache-dir")) return;
    const char *cause = may_have_tiers(flags) ? "some rank has no room for it" : "prefix caching is off";
    if (tier_pages(runtime, TIER_HOST))
        log_info("Cache in host memory: up to %s, for %" PRId64 " tokens more",
                 spell_bytes(tier_bytes(runtime, TIER_HOST)).text, tier_tokens(runtime, TIER_HOST));
    else if (flags_real(flags, "kv-offloading-size") > 0)
        log_warning("--kv-offloading-size has no effect: %s", cause);
    if (tier_pages(runtime, TIER_DISK))
        log_disk(runtime);
    else if (flags_given(flags, "kv-cache-dir"))
        log_warning("--kv-cache-dir has no effect: %s", cause);
}
