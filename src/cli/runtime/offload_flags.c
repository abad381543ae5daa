#include "cli/runtime/offload_flags.h"

#include <string.h>

#include "backend/cuda/plan/offload.h"
#include "base/log.h"
#include "base/machine.h"
#include "cli/runtime/spell_bytes.h"

/* Pinned memory cannot be swapped, so `auto` leaves the machine this share of what is free. */
static const double SPARED_SHARE = 0.1;

static double flag_value(const Runtime *runtime) { return flags_real(runtime->flags, "cpu-offload-gb"); }

static size_t expert_bytes(const Runtime *runtime) {
    return offload_expert_bytes(model_program(runtime->model));
}

/* NULL if there is none. */
static const char *obstacle(const Runtime *runtime) {
    if (!runtime->device.gpu) return "the model runs on the CPU";
    if (runtime->device.card.unified_memory) return "this GPU already uses the host's memory";
    return expert_bytes(runtime) ? NULL : "only routed experts are offloaded, and this model has none";
}

/* A plan for a card that is not here is for another machine. */
static size_t free_bytes(const Runtime *runtime) {
    return runtime->device.backend ? machine_free_bytes("") : SIZE_MAX / 2;
}

size_t offload_flags_given_bytes(const Runtime *runtime) {
    if (flag_value(runtime) <= 0 || obstacle(runtime)) return 0;
    return MIN(expert_bytes(runtime), (size_t)(flag_value(runtime) * 0x1p30));
}

size_t offload_flags_auto_bytes(const Runtime *runtime) {
    if (flag_value(runtime) >= 0 || obstacle(runtime)) return 0;
    double room = (1 - SPARED_SHARE) * (double)free_bytes(runtime) / runtime->place.local_ranks;
    return MIN(expert_bytes(runtime), (size_t)room);
}

bool offload_flags_check(const Runtime *runtime, Error *error) {
    if (flag_value(runtime) != 0 && obstacle(runtime))
        log_warning("--cpu-offload-gb has no effect: %s", obstacle(runtime));
    size_t wanted = offload_flags_given_bytes(runtime) * runtime->place.local_ranks;
    return !wanted || wanted <= free_bytes(runtime) ||
           error_set(
               error,
               "--cpu-offload-gb asks this machine for %s, but only %s of its memory is free, within the "
               "limits of control groups; lower it (it counts GiB for each GPU), or give it as auto",
               spell_bytes(wanted).text, spell_bytes(free_bytes(runtime)).text);
}

Buffer offload_flags_describe(const Runtime *runtime) {
    const OffloadPlan *offload = &runtime->plan.offload;
    const PassTime *time = &runtime->plan.time.model;
    Buffer text = {0};
    if (!offload->layers) return text;
    buffer_printf(
        &text, "%s of %d layers in host memory; the GPU holds %.0f%% of them in %s, with %s to stage more\n",
        spell_bytes(offload->host_bytes).text, offload->layers, 100 * time->fetch.held_share,
        spell_bytes(offload->pool_bytes).text, spell_bytes(offload->staging_bytes).text);
    buffer_printf(
        &text,
        "at %s %.0f GB/s, one stream is projected at %.0f tokens/s if %.0f%% miss, and each chunk of a "
        "long prompt takes at least %.2f s\n",
        offload->copy_rate > 0 ? "a measured" : "an assumed",
        (double)offload->host_bytes / time->fetch.seconds / 1e9, 1 / pass_seconds(time, 1, 0),
        100 * fetch_miss_rate(&time->fetch), fetch_stream_seconds(&time->fetch));
    return text;
}

void offload_flags_log(const Runtime *runtime) {
    Buffer text = offload_flags_describe(runtime);
    for (char *rest = text.data; rest && *rest;) {
        const char *line = strsep(&rest, "\n");
        log_info("Experts: %s", line);
    }
    buffer_free(&text);
}
