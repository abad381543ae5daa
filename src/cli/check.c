/* nibble check: holds this machine's kernels against the CPU's reference (docs/dev/testing.md). */
#include <stdio.h>
#include <string.h>

#include "backend/conformance.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/measure/matrix_check.h"
#include "backend/cuda/plan/weights.h"
#include "backend/fp8_inputs.h"
#include "base/clock.h"
#include "cli/commands.h"
#include "cli/runtime/parallel.h"
#include "cli/runtime/runtime.h"
#include "cli/runtime/sizing.h"

/* Rounding gives a hundredth or two, and a wrong kernel several tenths. Values that differ by rounding may
 * fall on different sides in an FP8 cache or input, whose steps are far coarser. */
static const double TOLERANCE = 0.06, FP8_TOLERANCE = 0.15;

typedef struct {
    const Flags *flags;
    const Program *program;
    Inventory inventory;
    Device device; /* without its back end */
    Precision precision;
    int compared, wrong;
} Check;

static const char *verdict(Check *check, bool right) {
    check->compared++, check->wrong += !right;
    return right ? "ok" : "WRONG";
}

#ifdef NIBBLE_CUDA
static bool check_sizes(Check *check, const MatrixKind *kind, bool fp8_inputs, KindResult *results, int count,
                        Error *error) {
    CudaOptions options = device_gpu_options(check->flags, 0);
    if (!cuda_check_matrices(&options, kind, fp8_inputs, results, count, error))
        return error_wrap(error, "%s", kind->role);
    for (const KindResult *result = results; result < results + count; result++)
        printf("  %14d  %-10s %9.4f %12.1f  %s\n", result->tokens, result->kernel, result->error,
               1e6 * result->seconds, verdict(check, result->right));
    return true;
}

static bool check_kind(Check *check, const MatrixKind *kind, Error *error) {
    KindResult results[] = {{.tokens = 1}, {.tokens = 4}, {.tokens = 32}, {.tokens = 128}, {.tokens = 2048}};
    int count = (int)COUNT_OF(results) - (kind->use == USE_HEAD); /* a prompt needs one row of logits */
    printf("%s, %d x %d, %s\n", kind->role, kind->rows, kind->cols, matrix_label(kind->first).text);
    fflush(stdout);
    bool fp8_too = kind->use != USE_HEAD && matrix_suits_fp8_inputs(kind->first, check->precision.fp8);
    return check_sizes(check, kind, false, results, count, error) &&
           (!fp8_too || check_sizes(check, kind, true, results + count - 1, 1, error));
}

/* The MTP layer mostly repeats the shapes and formats of the others. */
static bool tried_before(const Inventory *inventory, const MatrixKind *kind) {
    for (const MatrixKind *other = inventory->kinds; other < kind; other++)
        if (other->use == kind->use && other->rows == kind->rows && other->cols == kind->cols &&
            strcmp(matrix_label(other->first).text, matrix_label(kind->first).text) == 0)
            return true;
    return false;
}

static bool check_matrices(Check *check, Error *error) {
    const Inventory *inventory = &check->inventory;
    printf("\nMatrices: random weights of each shape and format, against exact sums\n");
    printf("  %14s  %-10s %9s %12s\n", "tokens", "kernel", "error", "microseconds");
    for (const MatrixKind *kind = inventory->kinds; kind < inventory->kinds + inventory->count; kind++)
        if (kind->use != USE_LOOKUP && !tried_before(inventory, kind) && !check_kind(check, kind, error))
            return false;
    return true;
}
#else
static bool check_matrices(Check *check, Error *error) {
    (void)check, (void)error;
    return true;
}
#endif

static Backend *open_device(const Check *check, Device *device, Error *error) {
    return device_open(device, check->flags, (Place){.ranks = 1, .local_ranks = 1}, error) ? device->backend
                                                                                           : NULL;
}

static bool record(const Check *check, bool reference, const Program *one_layer, Recording *recording,
                   Error *error) {
    CpuOptions plain = {.threads = (int)flags_int(check->flags, "threads"), .isa = "plain"};
    Backend *backend = reference ? cpu_backend_open(&plain, error) : open_device(check, &(Device){0}, error);
    if (!backend) return false;
    bool ok = conformance_record(backend, one_layer, check->precision, recording, error);
    backend->close(backend);
    return ok;
}

static bool time_steps(const Check *check, const Program *one_layer, double *seconds, Error *error) {
    Backend *backend = open_device(check, &(Device){0}, error);
    if (!backend) return false;
    bool ok = conformance_time(backend, one_layer, check->precision, seconds, error);
    backend->close(backend);
    return ok;
}

static void print_layer_title(const Program *program, int layer) {
    const Op *ops = program_layer(program, layer);
    if (layer < program_main_layers(program))
        printf("layer %d", layer);
    else
        printf("MTP layer");
    const char *first = ops[0].kind == OP_DELTA ? "delta rule"
                        : ops[0].kind == OP_GQA ? "grouped attention"
                        : ops[0].mla.indexer    ? "sparse latent attention"
                                                : "latent attention";
    printf(", %s%s, %s\n", program_window(program, ops) ? "windowed " : "", first,
           ops[1].kind == OP_MOE ? "experts" : "dense MLP");
    fflush(stdout);
}

static bool check_layer(Check *check, int layer, Error *error) {
    Arena arena = {0};
    Program compared =
        program_one_layer(check->program, (OneLayerOptions){layer, CONFORMANCE_WINDOW, true}, &arena);
    Program timed =
        program_one_layer(check->program, (OneLayerOptions){layer, CONFORMANCE_WINDOW, false}, &arena);
    Recording found = {0}, expected = {0};
    double seconds[WORKLOADS];
    print_layer_title(check->program, layer);
    bool ok = record(check, false, &compared, &found, error) &&
              record(check, true, &compared, &expected, error) && time_steps(check, &timed, seconds, error);
    for (int workload = 0; ok && workload < workload_count(check->precision); workload++) {
        bool fp8 = check->precision.cache_type == CACHE_FP8 || workload == FP8_WORKLOAD;
        bool right = true;
        printf("  %14s", WORKLOAD[workload].name);
        for (Stage stage = 0; stage < STAGES; stage++) {
            double distance = recording_error(&found, &expected, workload, stage);
            right &= distance < (fp8 ? FP8_TOLERANCE : TOLERANCE);
            printf(" %10.4f", distance);
        }
        printf(" %12.0f  %s\n", 1e6 * seconds[workload], verdict(check, right));
    }
    recording_free(&found), recording_free(&expected);
    arena_free(&arena);
    return ok;
}

/* Whether it is the first with some kind of matrix, or with its window. */
static bool brings_news(const Check *check, int layer) {
    const Program *program = check->program;
    for (size_t i = 0; i < check->inventory.count; i++)
        if (check->inventory.kinds[i].first_layer == layer) return true;
    for (int earlier = 0; earlier < layer; earlier++)
        if (program_window(program, program_layer(program, earlier)) ==
            program_window(program, program_layer(program, layer)))
            return false;
    return true;
}

static bool check_layers(Check *check, Error *error) {
    printf("\nLayers: the error of each operation with the model's weights, against the plain CPU path\n");
    printf("  %14s %10s %10s %10s %10s %12s\n", "step", "embedding", "attention", "MLP", "head",
           "microseconds");
    for (int layer = 0; layer < program_layers(check->program); layer++)
        if (brings_news(check, layer) && !check_layer(check, layer, error)) return false;
    return true;
}

static bool name_device(Check *check, Error *error) {
    Device device;
    Backend *backend = open_device(check, &device, error);
    if (!backend) return false;
    bool is_reference = !device.gpu && strcmp(backend->kind, "plain") == 0;
    check->device = (Device){.gpu = device.gpu, .card = device.card};
    if (!is_reference) printf("Device: %s\n", backend->device);
    backend->close(backend);
    return !is_reference ||
           error_set(error, "there is nothing to compare: without a GPU or a vector instruction set, models "
                            "run on the plain path, which is the reference itself");
}

static bool survey_link(const Flags *flags, Ranks *ranks, Backend *backend, LinkSurvey *survey,
                        Error *error) {
    Runtime runtime;
    bool ok = runtime_open_model(&runtime, flags, error);
    if (ok) {
        json_t *settings = parallel_settings(flags, &runtime.speculation, backend, model_info(runtime.model));
        survey->hidden = model_program(runtime.model)->hidden;
        ranks_link(ranks, backend, settings, survey);
        json_decref(settings);
    }
    runtime_close(&runtime, NULL);
    return ok;
}

/* Starts and joins the ranks as a server does. A link that cannot serve ends them all. */
static bool check_link(const Flags *flags, Place place, Error *error) {
    Ranks *ranks = place.local_rank > 0 ? parallel_join(place, flags) : NULL;
    Device device;
    if (!device_open(&device, flags, place, error)) {
        if (ranks) ranks_abandon(ranks, error);
        return false;
    }
    Backend *backend = device.backend;
    if (backend->device_count && backend->device_count < place.local_ranks) {
        printf("\nLinks: not tested, since this machine shows %d of the %d GPUs\n", backend->device_count,
               place.local_ranks);
        backend->close(backend);
        return true;
    }
    if (!ranks) {
        printf("\nLinks: known sums over %d ranks%s\n", place.ranks,
               place.local_ranks < place.ranks ? "; run the same check on every machine" : "");
        fflush(stdout);
        ranks = parallel_join(place, flags);
    }
    LinkSurvey survey = {.thorough = true};
    if (!survey_link(flags, ranks, backend, &survey, error)) ranks_abandon(ranks, error);
    if (place.local_rank == 0) fputs(buffer_text(&survey.report), stdout);
    buffer_free(&survey.report);
    ranks_disband(ranks);
    backend->close(backend);
    ranks_close(ranks);
    return true;
}

bool check_run(const Flags *flags, Error *error) {
    Place place;
    if (!parallel_place(&place, flags, error)) return false;
    if (place.local_rank > 0) return check_link(flags, place, error);
    Check check = {.flags = flags, .precision.cache_type = sizing_cache_type(flags)};
    if (!name_device(&check, error)) return false;
    Runtime runtime;
    bool ok = runtime_open_model(&runtime, flags, error) &&
              sizing_fp8_scope(flags, &check.device, runtime.model, &check.precision.fp8, error);
    if (ok) {
        check.program = model_program(runtime.model);
        check.inventory = inventory_take(check.program, gpu_can_fuse);
        ok = (!check.device.gpu || check_matrices(&check, error)) && check_layers(&check, error);
    }
    ok = ok && (place.ranks == 1 || check_link(flags, place, error));
    if (ok && !check.wrong)
        printf("\nAll %d results are right. That took %.0f s.\n", check.compared,
               clock_seconds() - runtime.started_at);
    free(check.inventory.kinds);
    runtime_close(&runtime, NULL);
    fflush(stdout);
    return ok && (!check.wrong || error_set(error,
                                            "%d of %d results are wrong, so do not serve this model here; "
                                            "please report the table above",
                                            check.wrong, check.compared));
}
