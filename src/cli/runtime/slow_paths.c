#include "cli/runtime/slow_paths.h"

#include <string.h>

#include "base/buffer.h"
#include "base/log.h"
#include "base/memory.h"

typedef bool Test(const KindReport *kind);

static bool permutes(const KindReport *kind) { return kind->permutes; }

static bool is_unfused_gate(const KindReport *kind) { return kind->unfused_gate; }

/* `what` follows the roles of the kinds that pass the test. */
static void add_for_kinds(json_t *found, const GpuReport *report, Test *test, const char *what) {
    const MatrixKind *kinds = report->inventory.kinds;
    Buffer roles = {0};
    for (size_t i = 0; i < report->inventory.count; i++) {
        bool is_new = test(&report->kinds[i]);
        for (size_t earlier = 0; earlier < i; earlier++)
            is_new &= !test(&report->kinds[earlier]) || strcmp(kinds[earlier].role, kinds[i].role) != 0;
        if (is_new) buffer_printf(&roles, "%s%s", roles.size ? ", " : "", kinds[i].role);
    }
    if (roles.size) json_array_append_new(found, json_sprintf("%s: %s", roles.data, what));
    buffer_free(&roles);
}

json_t *slow_paths_find(const GpuReport *report, const Device *device) {
    json_t *found = json_array();
    add_for_kinds(found, report, permutes,
                  "the columns are reordered (desc_act or actorder), so every GEMM first copies its input "
                  "in that order; a checkpoint without that option decodes faster");
    add_for_kinds(found, report, is_unfused_gate,
                  "gate and up differ in format or column order, so they take two GEMMs instead of one");
    if (report->mixed_layers)
        json_array_append_new(
            found,
            json_sprintf(
                "experts: %d of the layers mix types of weights, so a batch takes a GEMM for each type",
                report->mixed_layers));
    if (!device->gpu && strcmp(device->backend->kind, "plain") == 0)
        json_array_append_new(
            found, json_string("all matrices: the plain C reference is many times slower than the vector "
                               "instruction sets of --cpu-isa"));
    return found;
}

void slow_paths_warn(const Program *program, const Device *device) {
    GpuReport report = {0};
    if (device->gpu) gpu_report_make(&report, program, &device->card, (Fp8Scope){0}, &(Error){0});
    json_t *found = slow_paths_find(&report, device);
    for (size_t i = 0; i < json_array_size(found); i++)
        log_warning("Slow path for %s", json_string_value(json_array_get(found, i)));
    json_decref(found);
    gpu_report_free(&report);
}
