#include "cli/runtime/slow_paths.h"

#include <string.h>

#include "base/buffer.h"
#include "base/log.h"
#include "base/memory.h"
#include "model/inventory.h"

typedef bool Test(const MatrixKind *kind);

static bool is_reordered(const MatrixKind *kind) { return kind->first->order && kind->use != USE_LOOKUP; }

static bool is_split_mlp(const MatrixKind *kind) {
    return kind->split && (kind->use == USE_EXPERT || strstr(kind->role, "gate"));
}

/* `what` follows the roles of the kinds that pass the test. */
static void add_for_kinds(json_t *found, const Inventory *inventory, Test *test, const char *what) {
    Buffer roles = {0};
    for (const MatrixKind *kind = inventory->kinds; kind < inventory->kinds + inventory->count; kind++) {
        bool is_new = test(kind);
        for (const MatrixKind *earlier = inventory->kinds; earlier < kind; earlier++)
            is_new &= !test(earlier) || strcmp(earlier->role, kind->role) != 0;
        if (is_new) buffer_printf(&roles, "%s%s", roles.size ? ", " : "", kind->role);
    }
    if (roles.size) json_array_append_new(found, json_sprintf("%s: %s", roles.data, what));
    buffer_free(&roles);
}

static CodeType gpu_code(Linear linear) {
    return linear.matrix->format.code == CODE_F16 ? CODE_BF16 : linear.matrix->format.code;
}

static bool mixes_codes(const Moe *moe) {
    for (const Mlp *mlp = moe->experts; mlp < moe->experts + moe_held(moe); mlp++)
        if (gpu_code(mlp->gate) != gpu_code(moe->experts->gate) ||
            gpu_code(mlp->up) != gpu_code(moe->experts->up) ||
            gpu_code(mlp->down) != gpu_code(moe->experts->down))
            return true;
    return false;
}

static void add_for_gpu(json_t *found, const Program *program) {
    Inventory inventory = inventory_take(program);
    add_for_kinds(found, &inventory, is_reordered,
                  "the columns are reordered (desc_act or actorder), so every product first copies its input "
                  "in that order; a checkpoint without that option decodes faster");
    add_for_kinds(found, &inventory, is_split_mlp,
                  "gate and up differ in format or column order, so they take two products instead of one");
    free(inventory.kinds);

    int mixed = 0;
    for (int layer = 0; layer < program_layers(program); layer++) {
        const Op *op = program_layer(program, layer) + 1;
        mixed += op->kind == OP_MOE && mixes_codes(&op->moe);
    }
    if (mixed)
        json_array_append_new(
            found,
            json_sprintf(
                "experts: %d of the layers mix types of weights, so a batch takes a product for each type",
                mixed));
}

json_t *slow_paths_find(const Program *program, const Device *device) {
    json_t *found = json_array();
    if (device->gpu)
        add_for_gpu(found, program);
    else if (strcmp(device->backend->kind, "plain") == 0)
        json_array_append_new(
            found, json_string("all matrices: the plain C reference is many times slower than the vector "
                               "instruction sets of --cpu-isa"));
    return found;
}

void slow_paths_warn(const Program *program, const Device *device) {
    json_t *found = slow_paths_find(program, device);
    for (size_t i = 0; i < json_array_size(found); i++)
        log_warning("Slow path for %s", json_string_value(json_array_get(found, i)));
    json_decref(found);
}
