/* nibble inspect: what `serve` would make of a model with the same flags, from its configs and headers. */
#include "base/log.h"
#include "cli/commands.h"
#include "cli/inspect/findings.h"
#include "cli/runtime/spell_bytes.h"

/* Names the device, and finds its bandwidth if anything tells it. */
static void describe_device(Findings *findings, const Flags *flags) {
    const Device *device = &findings->runtime->device;
    const Gpu *card = &device->card;
    char *name = findings->device;
    if (device->backend) {
        findings->bandwidth = device->backend->read_bandwidth(device->backend);
        if (device->gpu)
            snprintf(name, sizeof findings->device, "%s, %s free", card->name,
                     spell_bytes(card->free_bytes).text);
        else
            snprintf(name, sizeof findings->device, "%s", device->backend->device);
    } else {
        snprintf(name, sizeof findings->device, "an idle %s of %s", card->name,
                 spell_bytes(card->total_bytes).text);
        if (flags_given(flags, "gpu")) findings->bandwidth = card->bandwidth;
    }
    if (device->gpu && flags_given(flags, "gpu-bandwidth"))
        findings->bandwidth = (double)flags_int(flags, "gpu-bandwidth");
}

static bool report_on_matrices(Findings *findings, Error *error) {
    const Device *device = &findings->runtime->device;
    GpuReport *report = &findings->report;
    if (!gpu_report_make(report, model_program(findings->runtime->model), device->gpu ? &device->card : NULL,
                         findings->runtime->plan.limits.fp8, error))
        return error_wrap(error, "serve would not start");
    for (size_t i = 0; !device->gpu && i < report->inventory.count; i++)
        for (int size = 0; size < REPORT_SIZES; size++)
            report->kinds[i].kernels[size] =
                report->inventory.kinds[i].use == USE_LOOKUP ? "lookup" : device->backend->kind;
    return true;
}

static bool inspect(Findings *findings, Runtime *runtime, Error *error) {
    const Flags *flags = runtime->flags;
    if (!device_open_for_planning(&runtime->device, flags, (size_t)flags_int(flags, "gpu-memory"),
                                  runtime->place, error))
        return false;
    bool fits = runtime_plan(runtime, error);
    if (!runtime->model || !report_on_matrices(findings, error)) return false;
    if (!runtime->plan.page_bytes) return false; /* the flags are wrong */
    describe_device(findings, flags);
    findings->misfit = fits ? NULL : error->message;
    (flags_bool(flags, "json") ? findings_print_json : findings_print)(findings);
    fflush(stdout);
    return fits || error_wrap(error, "serve would not start");
}

bool inspect_run(const Flags *flags, Error *error) {
    log_only_trouble();
    Runtime runtime;
    Findings findings = {.runtime = &runtime};
    bool ok = runtime_open_model(&runtime, flags, error) && inspect(&findings, &runtime, error);
    gpu_report_free(&findings.report);
    runtime_close(&runtime, NULL);
    return ok;
}
