#include "cli/inspect/findings.h"

#include <inttypes.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"
#include "cli/runtime/offload_flags.h"
#include "cli/runtime/slow_paths.h"
#include "cli/runtime/spell_bytes.h"
#include "cli/runtime/tier_flags.h"

typedef struct {
    size_t cache_bytes, cache_bytes_per_token;
    int64_t cache_tokens;
    int longest;
    size_t read_bytes[2]; /* for one token, at an empty context and at the longest */
} Figures;

static Figures work_out(const Runtime *runtime) {
    const Plan *plan = &runtime->plan;
    const Program *program = model_program(runtime->model);
    Figures figures = {.cache_bytes = plan->page_bytes * (size_t)plan->page_count};
    figures.read_bytes[0] = figures.read_bytes[1] =
        program_bytes_per_token(program) + program->state_values * sizeof(float);
    if (plan->page_bytes) figures.cache_bytes_per_token = runtime_cache_bytes(runtime, 1);
    if (!plan->page_count) return figures;
    Capacity capacity = engine_capacity(plan, program);
    figures.cache_tokens = capacity.tokens;
    figures.longest = MIN(capacity.longest, MAX(model_info(runtime->model)->max_len, plan->limits.max_len));
    figures.read_bytes[1] += runtime_cache_bytes(runtime, figures.longest);
    return figures;
}

typedef struct {
    const char *word, *sentence;
} MtpState;

static MtpState mtp_state(const Runtime *runtime) {
    static const MtpState unused[] = {
        [MTP_NOT_IN_FAMILY] = {"none", "none in this family; lookup drafts without one"},
        [MTP_STORED] = {"unused", "in the checkpoint, but unused; --spec-method mtp insists on it"},
        [MTP_DROPPED] = {"dropped",
                         "not in the checkpoint; --spec-model takes it from another, such as the original"},
        [MTP_UNKNOWN] = {"unknown", "unused; only the weights could tell whether the checkpoint has it"},
    };
    if (!runtime->speculation.mtp) return unused[model_info(runtime->model)->mtp];
    if (runtime->speculation.gives_way && model_info(runtime->model)->mtp == MTP_UNKNOWN)
        return (MtpState){"unknown",
                          "counted in, as config.json has one; only the weights could tell for sure"};
    return runtime->mtp_folder ? (MtpState){"grafted", "in use, from --spec-model"}
                               : (MtpState){"used", "in use"};
}

static void print_matrices(const Findings *findings) {
    const MatrixKind *kinds = findings->report.inventory.kinds;
    int role_width = (int)strlen("Matrices"), format_width = (int)strlen("format");
    for (size_t i = 0; i < findings->report.inventory.count; i++) {
        role_width = MAX(role_width, (int)strlen(kinds[i].role));
        format_width = MAX(format_width, (int)strlen(matrix_label(kinds[i].first).text));
    }
    printf("%-*s %6s %15s %10s  %-*s  kernels for %d, %d and %d tokens\n", role_width, "Matrices", "count",
           "shape", "size", format_width, "format", REPORT_TOKENS[0], REPORT_TOKENS[1], REPORT_TOKENS[2]);
    for (size_t i = 0; i < findings->report.inventory.count; i++) {
        const MatrixKind *kind = &kinds[i];
        printf("%-*s %6zu %7d x %-5d %10s  %-*s ", role_width, kind->role, kind->count, kind->rows,
               kind->cols, kind->bytes ? spell_bytes(kind->bytes).text : "tied", format_width,
               matrix_label(kind->first).text);
        for (int size = 0; size < REPORT_SIZES; size++) {
            const char *name = findings->report.kinds[i].kernels[size];
            printf(size + 1 < REPORT_SIZES ? " %-7s" : " %s\n", name ? name : "?");
        }
    }
}

static void print_ceiling(const Findings *findings, const Figures *figures) {
    double bandwidth = findings->bandwidth > 0 ? findings->bandwidth : 1e12;
    printf("Ceiling:  %.1f tokens/s", bandwidth / (double)figures->read_bytes[0]);
    if (figures->longest) printf(", or %.1f at that context,", bandwidth / (double)figures->read_bytes[1]);
    printf(" for one stream without drafts\n          (%s a token, at %.0f GB/s%s)\n",
           spell_bytes(figures->read_bytes[0]).text, bandwidth / 1e9,
           findings->bandwidth > 0 ? "" : "; name your card with --gpu, or give --gpu-bandwidth");
}

/* What an INT8 cache would make of a 16-bit one. */
typedef struct {
    int64_t cache_tokens;
    double ceiling_gain; /* at the longest context that fits now */
} NarrowCache;

static NarrowCache narrow_cache(const Runtime *runtime, const Figures *figures) {
    const Plan *plan = &runtime->plan;
    const Program *program = model_program(runtime->model);
    if (plan->limits.cache_type != CACHE_WIDE || !figures->longest) return (NarrowCache){0};
    size_t page_bytes = cache_token_bytes(program, CACHE_INT8, 0) * plan->page_tokens * program->cache_layers;
    double share = (double)page_bytes / (double)plan->page_bytes;
    double weights = (double)figures->read_bytes[0], all = (double)figures->read_bytes[1];
    return (NarrowCache){.cache_tokens = (int64_t)((double)figures->cache_tokens / share),
                         .ceiling_gain = all / (weights + (all - weights) * share)};
}

static void print_tier(const Runtime *runtime, Tier tier, const char *label, const char *flag) {
    if (tier_bytes(runtime, tier))
        printf("%-9s %" PRId64 " tokens in up to %s\n", label, tier_tokens(runtime, tier),
               spell_bytes(tier_bytes(runtime, tier)).text);
    else
        printf("%-9s no cache; see %s\n", label, flag);
}

static void print_experts(const Runtime *runtime) {
    Buffer text = offload_flags_describe(runtime);
    for (char *rest = text.data; rest && *rest;) {
        const char *label = rest == text.data ? "Experts:" : "";
        printf("%-9s %s\n", label, strsep(&rest, "\n"));
    }
    buffer_free(&text);
}

void findings_print(const Findings *findings) {
    const Runtime *runtime = findings->runtime;
    const Program *program = model_program(runtime->model);
    const ModelInfo *info = model_info(runtime->model);
    Figures figures = work_out(runtime);
    printf("Model:    %s, %d layers%s\n", info->family, program_main_layers(program),
           runtime->dummy ? ", with the formats that config.json describes" : "");
    printf("Device:   %s\n", findings->device);
    if (runtime->place.ranks > 1)
        printf("Ranks:    %d; shapes and sizes are one rank's\n", runtime->place.ranks);
    putchar('\n');
    print_matrices(findings);
    printf("\nMTP:      %s\n", mtp_state(runtime).sentence);
    printf("Memory:   weights %s, scratch %s, cache %s\n", spell_bytes(runtime->plan.weight_bytes).text,
           spell_bytes(runtime->plan.scratch_bytes).text, spell_bytes(figures.cache_bytes).text);
    print_experts(runtime);
    printf("Cache:    %" PRId64 " tokens of %zu bytes\n", figures.cache_tokens,
           figures.cache_bytes_per_token);
    if (runtime->plan.snapshot_pages)
        printf("State:    %s for %d sequences; a snapshot takes the place of %d tokens\n",
               spell_bytes(runtime->plan.state_bytes).text, runtime->plan.limits.max_slots,
               runtime->plan.snapshot_pages * runtime->plan.page_tokens);
    print_tier(runtime, TIER_HOST, "Host:", "--kv-offloading-size");
    print_tier(runtime, TIER_DISK, "Disk:", "--kv-cache-dir");
    printf("Context:  %d of the model's %d tokens fit\n", figures.longest, info->max_len);
    print_ceiling(findings, &figures);
    NarrowCache narrow = narrow_cache(runtime, &figures);
    if (narrow.cache_tokens)
        printf("8 bits:   --kv-cache-dtype %s would hold about %" PRId64
               " tokens,\n          and raise the ceiling at that context by %.0f%%\n",
               cache_type_name(CACHE_INT8), narrow.cache_tokens, 100 * (narrow.ceiling_gain - 1));
    json_t *slow = slow_paths_find(&findings->report, &runtime->device);
    for (size_t i = 0; i < json_array_size(slow); i++)
        printf("Slow:     %s\n", json_string_value(json_array_get(slow, i)));
    json_decref(slow);
}

static void write_matrices(JsonWriter *json, const Findings *findings) {
    json_begin_array(json, "matrices");
    for (size_t i = 0; i < findings->report.inventory.count; i++) {
        const MatrixKind *kind = &findings->report.inventory.kinds[i];
        json_begin_object(json, NULL);
        json_write_string(json, "role", kind->role);
        json_write_int(json, "count", (int64_t)kind->count);
        json_write_int(json, "rows", kind->rows);
        json_write_int(json, "columns", kind->cols);
        json_write_int(json, "bytes", (int64_t)kind->bytes);
        json_write_string(json, "format", matrix_label(kind->first).text);
        json_begin_object(json, "kernels");
        for (int size = 0; size < REPORT_SIZES; size++) {
            char tokens[16];
            snprintf(tokens, sizeof tokens, "%d", REPORT_TOKENS[size]);
            json_write_string(json, tokens, findings->report.kinds[i].kernels[size]);
        }
        json_end_object(json);
        json_end_object(json);
    }
    json_end_array(json);
}

static void write_if_known(JsonWriter *json, const char *key, double value) {
    if (value > 0)
        json_write_double(json, key, value);
    else
        json_write_null(json, key);
}

void findings_print_json(const Findings *findings) {
    const Runtime *runtime = findings->runtime;
    Figures figures = work_out(runtime);
    Buffer text = {0};
    JsonWriter json = {.out = &text, .style = {.key_separator = ": ", .indent = "  "}};
    json_begin_object(&json, NULL);
    json_write_string(&json, "family", model_info(runtime->model)->family);
    json_write_string(&json, "formats_from", runtime->dummy ? "config" : "tensors");
    json_write_string(&json, "device", findings->device);
    json_write_int(&json, "ranks", runtime->place.ranks);
    write_matrices(&json, findings);
    json_write_string(&json, "mtp", mtp_state(runtime).word);
    json_write_int(&json, "weight_bytes", (int64_t)runtime->plan.weight_bytes);
    json_write_int(&json, "host_expert_bytes", (int64_t)runtime->plan.offload.host_bytes);
    json_write_int(&json, "expert_pool_bytes", (int64_t)runtime->plan.offload.pool_bytes);
    json_write_int(&json, "expert_staging_bytes", (int64_t)runtime->plan.offload.staging_bytes);
    json_write_int(&json, "scratch_bytes", (int64_t)runtime->plan.scratch_bytes);
    json_write_int(&json, "state_bytes", (int64_t)runtime->plan.state_bytes);
    json_write_int(&json, "cache_bytes", (int64_t)figures.cache_bytes);
    json_write_int(&json, "cache_bytes_per_token", (int64_t)figures.cache_bytes_per_token);
    json_write_int(&json, "cache_tokens", figures.cache_tokens);
    json_write_int(&json, "host_cache_bytes", (int64_t)tier_bytes(runtime, TIER_HOST));
    json_write_int(&json, "host_cache_tokens", tier_tokens(runtime, TIER_HOST));
    json_write_int(&json, "disk_cache_bytes", (int64_t)tier_bytes(runtime, TIER_DISK));
    json_write_int(&json, "disk_cache_tokens", tier_tokens(runtime, TIER_DISK));
    json_write_int(&json, "model_context", model_info(runtime->model)->max_len);
    json_write_int(&json, "longest_context", figures.longest);
    json_write_int(&json, "read_bytes_per_token", (int64_t)figures.read_bytes[0]);
    write_if_known(&json, "bandwidth", findings->bandwidth);
    write_if_known(&json, "ceiling", findings->bandwidth / (double)figures.read_bytes[0]);
    write_if_known(&json, "ceiling_at_longest",
                   figures.longest ? findings->bandwidth / (double)figures.read_bytes[1] : 0);
    NarrowCache narrow = narrow_cache(runtime, &figures);
    write_if_known(&json, "int8_cache_tokens", (double)narrow.cache_tokens);
    write_if_known(&json, "int8_ceiling_gain", narrow.ceiling_gain);
    json_t *slow = slow_paths_find(&findings->report, &runtime->device);
    json_write_value(&json, "slow_paths", slow);
    json_decref(slow);
    json_write_string(&json, "error", findings->misfit);
    json_end_object(&json);
    puts(text.data);
    buffer_free(&text);
}
