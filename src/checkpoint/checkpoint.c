#include "checkpoint/checkpoint.h"

#include <stdio.h>
#include <xxhash.h>

#include "checkpoint/dummy.h"
#include "checkpoint/formats.h"
#include "checkpoint/rounding.h"

typedef struct {
    char label[96];
    size_t matrices, bytes;
} Tally;

struct Checkpoint {
    Arena arena;
    Config config;
    Recipe *recipe;
    TensorSet *tensors; /* NULL for dummy weights */
    json_t *opened;     /* as keys, the modules and the vectors that were handed out */
    uint64_t seed;
    int quantize_bits;
    bool evict_pages, quantized;
    Tally *tallies;
    size_t tally_count, tally_capacity;
};

Checkpoint *checkpoint_open(const CheckpointOptions *options, Config config) {
    Checkpoint *checkpoint = xmalloc(sizeof *checkpoint);
    *checkpoint = (Checkpoint){.config = config,
                               .recipe = recipe_open(config, options->folder),
                               .opened = json_object(),
                               .seed = options->seed,
                               .quantize_bits = options->quantize_bits,
                               .evict_pages = options->evict_pages};
    if (config_ok(config) && !options->dummy)
        checkpoint->tensors = tensors_open(options->folder, config.error);
    if (checkpoint->tensors && options->evict_pages) tensors_keep_evicting(checkpoint->tensors);
    if (config_ok(config)) return checkpoint;
    checkpoint_close(checkpoint);
    return NULL;
}

void checkpoint_close(Checkpoint *checkpoint) {
    if (!checkpoint) return;
    arena_free(&checkpoint->arena);
    recipe_close(checkpoint->recipe);
    tensors_close(checkpoint->tensors);
    json_decref(checkpoint->opened);
    free(checkpoint->tallies);
    free(checkpoint);
}

static const Matrix *count_matrix(Checkpoint *checkpoint, const Matrix *matrix, const char *layout) {
    Tally tally = {0};
    snprintf(tally.label, sizeof tally.label, "%s%s", layout, matrix_label(matrix).text);
    size_t i = 0;
    while (i < checkpoint->tally_count && strcmp(checkpoint->tallies[i].label, tally.label) != 0) i++;
    if (i == checkpoint->tally_count) {
        RESERVE(checkpoint->tallies, checkpoint->tally_capacity, i + 1);
        checkpoint->tallies[checkpoint->tally_count++] = tally;
    }
    checkpoint->quantized |= code_bits(matrix->format.code) < 16;
    checkpoint->tallies[i].matrices++;
    checkpoint->tallies[i].bytes += matrix_bytes(matrix);
    return matrix;
}

unsigned checkpoint_narrow_input_codes(const Checkpoint *checkpoint) {
    return checkpoint->recipe->narrow_input_codes & ~checkpoint->recipe->wide_input_codes;
}

bool checkpoint_is_quantized(const Checkpoint *checkpoint) { return checkpoint->quantized; }

void checkpoint_evict_pages(const Checkpoint *checkpoint) {
    if (checkpoint->tensors && checkpoint->evict_pages) tensors_drop_pages(checkpoint->tensors);
}

const char *checkpoint_summary(Checkpoint *checkpoint) {
    Buffer line = {0};
    for (size_t i = 0; i < checkpoint->tally_count; i++) {
        const Tally *tally = &checkpoint->tallies[i];
        double mib = (double)tally->bytes / (1 << 20);
        buffer_printf(&line, "%s%s (%zu %s, %.2f %s)", i ? "; " : "", tally->label, tally->matrices,
                      tally->matrices == 1 ? "matrix" : "matrices", mib < 1024 ? mib : mib / 1024,
                      mib < 1024 ? "MiB" : "GiB");
    }
    return arena_keep(&checkpoint->arena, buffer_take(&line));
}

uint64_t checkpoint_fingerprint(Checkpoint *checkpoint) {
    const char *formats = checkpoint_summary(checkpoint);
    char *config = json_dumps(checkpoint->config.object, JSON_COMPACT | JSON_SORT_KEYS);
    CHECK(config);
    uint64_t hash = checkpoint->tensors ? tensors_fingerprint(checkpoint->tensors) : checkpoint->seed;
    hash = XXH64(config, strlen(config), XXH64(formats, strlen(formats), hash));
    free(config);
    return hash;
}

uint64_t checkpoint_files_hash(const Checkpoint *checkpoint) {
    return checkpoint->tensors ? tensors_files_hash(checkpoint->tensors) : 0;
}

static bool is_rounded(const Checkpoint *checkpoint, CodeType code, Role role) {
    return checkpoint->quantize_bits && code_bits(code) == 16 && role != ROLE_ROUTER;
}

static const Matrix *open_dummy(Checkpoint *checkpoint, const Module *module, MatrixSpec spec) {
    MatrixFormat format = module->scheme.format;
    if (!module->scheme.method) format = (MatrixFormat){.code = checkpoint->recipe->plain_code};
    if (is_rounded(checkpoint, format.code, spec.role))
        format = rounded_format(checkpoint->quantize_bits, spec.cols);
    bool grouped = format.group > 0 && format.group < spec.cols;
    if (grouped && format.group % 32 != 0 && format.code != CODE_FP4) {
        config_fail(checkpoint->config,
                    "a \"group_size\" of %d is not supported; use a checkpoint with a multiple of 32",
                    format.group);
        return NULL;
    }
    DummyOptions options = {.name = module->name,
                            .rows = spec.rows,
                            .cols = spec.cols,
                            .format = format,
                            .shuffled = module->scheme.reordered && grouped,
                            .seed = checkpoint->seed,
                            .deviation = spec.deviation};
    return count_matrix(checkpoint, arena_keep(&checkpoint->arena, dummy_matrix(&options)), "dummy ");
}

static const StoredMatrix *open_stored(const Module *module, MatrixReader *reader, const Tensor *codes) {
    StoredMatrix *stored = stored_new(module);
    stored->codes = codes->data;
    return tensor_is_sole(codes, module->error) && reader(module, codes, stored) ? stored : NULL;
}

/* `stored` may be NULL. */
static const Matrix *hand_out(Checkpoint *checkpoint, const StoredMatrix *stored, Role role) {
    if (!stored) return NULL;
    const Matrix *matrix = &stored->matrix;
    json_object_set_new(checkpoint->opened, matrix->name, json_null());
    if (!is_rounded(checkpoint, matrix->format.code, role))
        return count_matrix(checkpoint, matrix, stored->layout);
    matrix = arena_keep(&checkpoint->arena, rounded_matrix(matrix, checkpoint->quantize_bits));
    return count_matrix(checkpoint, matrix, "rounded on load to ");
}

/* Grafting 16-bit weights onto a checkpoint leaves the packed ones in their shard; the index drops them. */
static const Tensor *find_packed(const Module *module, const char *suffix) {
    const Tensor *packed = module_find(module, suffix), *plain = module_find(module, "weight");
    return plain && plain->source == SOURCE_INDEXED ? NULL : packed;
}

/* The suffix, type and shape of the codes tell the format, whatever the settings say. NULL without codes. */
static MatrixReader *choose_reader(const Module *module, const Tensor **codes) {
    for (int i = 0; i < FORMAT_COUNT; i++) {
        const char *suffix = FORMATS[i]->packed_suffix;
        *codes = suffix ? find_packed(module, suffix) : NULL;
        if (*codes && FORMATS[i]->claims(module, *codes, true)) return FORMATS[i]->open;
    }
    if (!(*codes = module_find(module, "weight"))) return NULL;
    for (int i = 0; i < FORMAT_COUNT; i++)
        if (FORMATS[i]->claims && FORMATS[i]->claims(module, *codes, false)) return FORMATS[i]->open;
    return plain_open;
}

static const StoredMatrix *open_module(Module *module) {
    const Tensor *codes;
    module->spare = !choose_reader(module, &codes);
    MatrixReader *reader = choose_reader(module, &codes);
    const Tensor *input_scales = module_find(module, "pre_quant_scale");
    if (input_scales)
        tensor_reject(input_scales, module->error, "no such tensor, as scaled inputs are not supported");
    else if (!reader)
        tensor_missing(arena_printf(module->arena, "%s.weight, .qweight or .weight_packed", module->name),
                       module->error);
    return reader && !input_scales ? open_stored(module, reader, codes) : NULL;
}

static bool describe_module(Checkpoint *checkpoint, const char *name, MatrixSpec spec, Module *module) {
    if (spec.cols % 8 != 0)
        config_fail(checkpoint->config,
                    "%s would have %d columns; use a model whose widths are multiples of 8", name, spec.cols);
    if (!config_ok(checkpoint->config)) return false;
    *module = (Module){.tensors = checkpoint->tensors,
                       .name = name,
                       .rows = spec.rows,
                       .cols = spec.cols,
                       .scheme = recipe_scheme(checkpoint->recipe, name, spec.role),
                       .recipe = checkpoint->recipe,
                       .arena = &checkpoint->arena,
                       .error = checkpoint->config.error};
    return true;
}

const Matrix *checkpoint_matrix(Checkpoint *checkpoint, const char *name, MatrixSpec spec) {
    Module module;
    if (!describe_module(checkpoint, name, spec, &module)) return NULL;
    if (!checkpoint->tensors) return open_dummy(checkpoint, &module, spec);
    return hand_out(checkpoint, open_module(&module), spec.role);
}

bool checkpoint_has_module(Checkpoint *checkpoint, const char *name) {
    Module module = {.tensors = checkpoint->tensors, .name = name};
    const Tensor *codes;
    return checkpoint->tensors && choose_reader(&module, &codes);
}

bool checkpoint_repeats(Checkpoint *checkpoint, const char *name, MatrixSpec spec, const char *other_name,
                        Role other_role) {
    Module module, other_module;
    if (!describe_module(checkpoint, name, spec, &module)) return false;
    const StoredMatrix *stored = open_module(&module);
    spec.role = other_role;
    if (!describe_module(checkpoint, other_name, spec, &other_module)) return false;
    const StoredMatrix *other = open_module(&other_module);
    json_object_set_new(checkpoint->opened, name, json_null());
    return stored && other && matrix_equal(&stored->matrix, &other->matrix);
}

static const Tensor *need_tensor(const Checkpoint *checkpoint, const char *name) {
    const Tensor *tensor = tensors_find(checkpoint->tensors, name);
    if (!tensor) tensor_missing(name, checkpoint->config.error);
    json_object_set_new(checkpoint->opened, name, json_null());
    return tensor && tensor_is_sole(tensor, checkpoint->config.error) ? tensor : NULL;
}

const Matrix *checkpoint_parameter(Checkpoint *checkpoint, const char *name, int rows, int cols) {
    MatrixSpec spec = {rows, cols, ROLE_ROUTER, 0};
    Module module;
    if (!describe_module(checkpoint, name, spec, &module)) return NULL;
    if (!checkpoint->tensors) return open_dummy(checkpoint, &module, spec);
    const Tensor *tensor = need_tensor(checkpoint, name);
    return tensor ? hand_out(checkpoint, open_stored(&module, plain_open, tensor), spec.role) : NULL;
}

const Matrix *checkpoint_slice(Checkpoint *checkpoint, const char *name, int stacks, int parts_each,
                               int index, MatrixSpec spec) {
    Module module;
    if (!describe_module(checkpoint, name, spec, &module)) return NULL;
    const Tensor *whole = need_tensor(checkpoint, name);
    if (!whole) return NULL;
    if (!tensor_is_float(whole) || whole->rank != 3 || whole->shape[0] != stacks ||
        whole->shape[1] != parts_each * spec.rows || whole->shape[2] != spec.cols) {
        tensor_reject(whole, module.error, "BF16, F16 or F32 [%d, %d, %d]", stacks, parts_each * spec.rows,
                      spec.cols);
        return NULL;
    }
    size_t part_bytes = (size_t)spec.rows * (size_t)spec.cols * (whole->dtype == DTYPE_F32 ? 4 : 2);
    Tensor part = {.dtype = whole->dtype,
                   .rank = 2,
                   .shape = {spec.rows, spec.cols},
                   .data = whole->data + (size_t)index * part_bytes};
    return hand_out(checkpoint, open_stored(&module, plain_open, &part), spec.role);
}

static float *dummy_floats(Checkpoint *checkpoint, const char *name, int count, float mean, float deviation) {
    float *values = ARENA_NEW(&checkpoint->arena, float, count);
    dummy_vector(name, checkpoint->seed, mean, deviation, count, values);
    return values;
}

/* Reads the tensor as `rows` rows, and transposes it. */
static float *read_floats(Checkpoint *checkpoint, const Tensor *tensor, size_t rows) {
    float *values = ARENA_NEW(&checkpoint->arena, float, tensor->count);
    size_t cols = tensor->count / rows;
    for (size_t i = 0; i < tensor->count; i++) {
        float value = values[i % cols * rows + i / cols] = load_float(tensor->data, tensor->dtype, i);
        if (isfinite(value)) continue;
        error_format(checkpoint->config.error,
                     "tensor %s in %s holds %f at index %zu, expected finite values; download the file again",
                     tensor->name, tensor->file, value, i);
        return NULL;
    }
    return values;
}

float *checkpoint_vector(Checkpoint *checkpoint, const char *name, int count, float mean, float deviation) {
    if (!config_ok(checkpoint->config)) return NULL;
    if (!checkpoint->tensors) return dummy_floats(checkpoint, name, count, mean, deviation);
    const Tensor *tensor = need_tensor(checkpoint, name);
    if (!tensor) return NULL;
    if (tensor_is_float(tensor) && tensor->rank == 1 && tensor->shape[0] == count)
        return read_floats(checkpoint, tensor, 1);
    tensor_reject(tensor, checkpoint->config.error, "BF16, F16 or F32 [%d]", count);
    return NULL;
}

const float *checkpoint_filters(Checkpoint *checkpoint, const char *name, int channels, int taps) {
    if (!config_ok(checkpoint->config)) return NULL;
    if (!checkpoint->tensors)
        return dummy_floats(checkpoint, name, channels * taps, 0, 1 / sqrtf((float)taps));
    const Tensor *tensor = need_tensor(checkpoint, name);
    if (!tensor) return NULL;
    if (tensor_is_float(tensor) && tensor->rank == 3 && tensor->shape[0] == channels &&
        tensor->shape[1] == 1 && tensor->shape[2] == taps)
        return read_floats(checkpoint, tensor, (size_t)channels);
    tensor_reject(tensor, checkpoint->config.error, "BF16, F16 or F32 [%d, 1, %d]", channels, taps);
    return NULL;
}

const Tensor *checkpoint_find(const Checkpoint *checkpoint, const char *name) {
    return checkpoint->tensors ? tensors_find(checkpoint->tensors, name) : NULL;
}

Config checkpoint_config(const Checkpoint *checkpoint) { return checkpoint->config; }

/* The codes of a module that was read belong to it, also those that another format's superseded. */
static bool was_read(const Checkpoint *checkpoint, const char *name) {
    const char *suffix = strrchr(name, '.');
    bool is_codes = suffix && strcmp(suffix + 1, "weight") == 0;
    for (int i = 0; suffix && i < FORMAT_COUNT; i++)
        is_codes |= FORMATS[i]->packed_suffix && strcmp(suffix + 1, FORMATS[i]->packed_suffix) == 0;
    return json_object_get(checkpoint->opened, name) ||
           (is_codes && json_object_getn(checkpoint->opened, name, (size_t)(suffix - name)));
}

const Tensor *checkpoint_next_unread(const Checkpoint *checkpoint, const Tensor *previous) {
    if (!checkpoint->tensors) return NULL;
    size_t count;
    const Tensor *all = tensors_all(checkpoint->tensors, &count);
    for (size_t i = previous ? (size_t)(previous - all) + 1 : 0; i < count; i++)
        if (all[i].source <= SOURCE_SHARD && !was_read(checkpoint, all[i].name)) return &all[i];
    return NULL;
}
