/* nibble inspect: what `serve` would make of a model with the same flags, from its configs and headers. */
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "cli/commands.h"
#include "cli/inspect/findings.h"
#include "cli/runtime/spell_bytes.h"

static void survey_absent_gpu(Findings *findings, const Flags *flags, GpuMemory *memory) {
    size_t bytes = (size_t)flags_int(flags, "gpu-memory");
    *memory = (GpuMemory){"GPU", bytes, bytes};
#ifdef NIBBLE_CUDA
    CudaOptions options = device_gpu_options(flags, 0);
    cuda_survey_absent(&options, &findings->inventory, findings->kernels);
    const char *note = flags_is(flags, "kernel", "wgmma") ? "" : " (a Hopper also has wgmma kernels)";
#else
    const char *note = " (built without CUDA, this nibble cannot name its kernels)";
#endif
    snprintf(findings->device, sizeof findings->device, "an idle GPU of %s%s", spell_bytes(bytes).text, note);
}

static bool survey_gpu(Findings *findings, const Flags *flags, GpuMemory *memory, Error *error) {
    GpuSurvey survey = {0};
#ifdef NIBBLE_CUDA
    CudaOptions options = device_gpu_options(flags, 0);
    bool ok = cuda_survey(&options, &findings->inventory, &survey, findings->kernels, error);
#else
    (void)flags;
    bool ok = error_set(error, "this nibble was built without CUDA");
#endif
    if (!ok) return error_wrap(error, "pass --gpu-memory or --device cpu, since the GPU cannot be used");
    *memory = (GpuMemory){"GPU", survey.total_bytes, survey.free_bytes};
    findings->bandwidth = survey.bandwidth;
    snprintf(findings->device, sizeof findings->device, "%s, %s free", survey.name,
             spell_bytes(survey.free_bytes).text);
    return true;
}

static bool survey_cpu(Findings *findings, Runtime *runtime, Error *error) {
    if (!device_open(&runtime->device, runtime->flags, runtime->place, error)) return false;
    Backend *backend = runtime->device.backend;
    snprintf(findings->device, sizeof findings->device, "%s", backend->device);
    findings->bandwidth = backend->read_bandwidth(backend);
    for (size_t i = 0; i < findings->inventory.count; i++)
        for (int size = 0; size < SURVEY_SIZES; size++)
            findings->kernels[i].by_size[size] =
                findings->inventory.kinds[i].use == USE_LOOKUP ? "lookup" : backend->kind;
    return true;
}

static bool inspect(Findings *findings, Runtime *runtime, Error *error) {
    const Flags *flags = runtime->flags;
    bool absent = flags_given(flags, "gpu-memory"), gpu = absent || device_wants_gpu(flags);
    GpuMemory memory;
    if (absent)
        survey_absent_gpu(findings, flags, &memory);
    else if (gpu ? !survey_gpu(findings, flags, &memory, error) : !survey_cpu(findings, runtime, error))
        return false;
    if (gpu && flags_given(flags, "gpu-bandwidth"))
        findings->bandwidth = (double)flags_int(flags, "gpu-bandwidth");

    bool fits = runtime_estimate(runtime, gpu ? &memory : NULL, error);
    if (!runtime->plan.page_bytes) return false; /* the flags are wrong */
    findings->misfit = fits ? NULL : error->message;
    (flags_bool(flags, "json") ? findings_print_json : findings_print)(findings);
    fflush(stdout);
    return fits || error_wrap(error, "serve would not start");
}

bool inspect_run(const Flags *flags, Error *error) {
    log_only_trouble();
    Runtime runtime;
    Findings findings = {.runtime = &runtime};
    bool ok = runtime_open_model(&runtime, flags, error);
    if (ok) {
        findings.inventory = inventory_take(model_program(runtime.model));
        findings.kernels = xcalloc(findings.inventory.count, sizeof *findings.kernels);
        ok = inspect(&findings, &runtime, error);
    }
    free(findings.kernels);
    free(findings.inventory.kinds);
    runtime_close(&runtime, NULL);
    return ok;
}
