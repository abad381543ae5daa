#include "cli/runtime/open_checkpoint.h"

#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "checkpoint/weight_map.h"
#include "cli/runtime/tier_flags.h"

HubOptions hub_options_for(const Flags *flags, const char *model, const char *revision) {
    return (HubOptions){.model = model,
                        .revision = revision,
                        .download_dir = flags_text(flags, "download-dir"),
                        .token = flags_text(flags, "hf-token")};
}

static bool find_mtp(Runtime *runtime, Error *error) {
    if (!runtime->speculation.model) return true;
    HubOptions hub =
        hub_options_for(runtime->flags, runtime->speculation.model, runtime->speculation.revision);
    hub.skip_weights = runtime->dummy || runtime->no_download;
    hub.only_mtp = true;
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

bool read_model(Runtime *runtime, Error *error) {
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

bool drop_mtp(Runtime *runtime, Error *error) {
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

bool open_checkpoint(Runtime *runtime, Error *error) {
    const Flags *flags = runtime->flags;
    HubOptions hub = hub_options_for(flags, flags_text(flags, "model"), flags_text(flags, "revision"));
    hub.skip_weights = runtime->dummy || runtime->no_download;
    runtime->folder = hub_resolve(&hub, error);
    if (!runtime->folder || !find_mtp(runtime, error)) return false;
    if (runtime->no_download && !runtime->dummy) do_without_absent_weights(runtime);
    runtime_lap(runtime, "files");

    if (!open_model(runtime, error)) return false;
    runtime_lap(runtime, "checks");
    return true;
}
