#include "checkpoint/recipe.h"

#include <string.h>

#include "base/memory.h"
#include "checkpoint/rules.h"

enum { MAX_GROUP = 1 << 24 };

struct Recipe {
    Rules *rules;
    Scheme usual; /* where no rule matches */
    bool packs_head, packs_embedding;
    Rules *only; /* if set, a linear that it does not match is plain */
    bool gptq_v2;
};

static const Scheme PLAIN = {METHOD_NONE};
static const MatrixFormat NVFP4 = {.code = CODE_FP4, .scale = SCALE_BF16, .group = 16};

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static const char *name_at(Config config, const json_t *list, size_t index) {
    const json_t *entry = json_array_get(list, index);
    if (json_is_string(entry)) return json_string_value(entry);
    config_fail(config, "a list of modules holds %s, expected strings; correct it", json_type_name(entry));
    return "";
}

/* Entries may be lists themselves. */
static void add_names(Rules *rules, Config config, const json_t *list, MatchKind kind, Scheme scheme) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *entry = json_array_get(list, i);
        if (json_is_array(entry))
            add_names(rules, config, entry, kind, scheme);
        else
            rules_add(rules, config, kind, name_at(config, list, i), scheme);
    }
}

static CodeType read_width(Config config, const char *key, int fallback) {
    int bits = config_int(config, key, fallback, 1, 32);
    if (bits != 4 && bits != 8)
        config_fail(config, "\"%s\" is %d, which is not supported; use a 4-bit or an 8-bit checkpoint", key,
                    bits);
    return bits == 8 ? CODE_INT8 : CODE_INT4;
}

static int read_group(Config config, const char *key, int fallback) {
    int group = config_int(config, key, fallback, -1, MAX_GROUP);
    return MAX(group, 0);
}

static void read_block(Config config, const char *key, Scheme *scheme) {
    const json_t *block = config_array(config, key);
    if (!block) return;
    json_int_t rows = json_integer_value(json_array_get(block, 0));
    json_int_t cols = json_integer_value(json_array_get(block, 1));
    if (json_array_size(block) != 2 || MIN(rows, cols) < 1 || MAX(rows, cols) > MAX_GROUP) {
        config_fail(config, "\"%s\" must be two sizes, such as [128, 128]; correct it", key);
        return;
    }
    scheme->block_rows = (int)rows;
    scheme->format.group = (int)cols;
}

static Scheme gptq_scheme(Config config, Scheme scheme) {
    scheme.format.code = read_width(config, "bits", code_bits(scheme.format.code));
    scheme.format.group = read_group(config, "group_size", scheme.format.group);
    scheme.format.has_zeros = !config_bool(config, "sym", !scheme.format.has_zeros);
    scheme.reordered = config_bool(config, "desc_act", scheme.reordered);
    return scheme;
}

static void read_gptq(Recipe *recipe, Config config) {
    const char *layout = config_spelling(config, "checkpoint_format", "format");
    recipe->gptq_v2 = config_choice(config, layout, CHOICES("gptq", "gptq_v2")) == 1;
    config_choice(config, "pack_dtype", CHOICES("int32"));
    if (config_bool(config, "is_marlin_format", false))
        config_fail(config, "the marlin layout is not supported; use a checkpoint in the gptq layout");
    recipe->usual = gptq_scheme(config, (Scheme){METHOD_GPTQ, .format = {CODE_INT4, SCALE_F16, 128, false}});
    recipe->packs_head = config_bool(config, "lm_head", false);

    const json_t *only = config_array(config, "modules_in_block_to_quantize");
    if (json_array_size(only)) add_names(recipe->only = rules_open(), config, only, MATCH_PART, PLAIN);

    /* Exclusions come first, as in GPTQModel, which wrote the tensors. */
    Config dynamic = config_object(config, "dynamic");
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)dynamic.object, key, value) {
        if (starts_with(key, "-:")) rules_add(recipe->rules, config, MATCH_REGEX, key + 2, PLAIN);
    }
    json_object_foreach((json_t *)dynamic.object, key, value) {
        if (starts_with(key, "-:")) continue;
        Scheme scheme = gptq_scheme(config_object(dynamic, key), recipe->usual);
        rules_add(recipe->rules, config, MATCH_REGEX, starts_with(key, "+:") ? key + 2 : key, scheme);
    }
}

static void read_awq(Recipe *recipe, Config config) {
    const char *layout = config_spelling(config, "checkpoint_format", "format");
    config_choice(config, config_spelling(config, "version", layout), CHOICES("gemm"));
    const char *bits = config_spelling(config, "bits", "w_bit");
    if (read_width(config, bits, 4) != CODE_INT4)
        config_fail(config, "\"%s\" is 8, which is not supported for AWQ; use a 4-bit checkpoint", bits);
    int group = read_group(config, config_spelling(config, "group_size", "q_group_size"), 128);
    bool has_zeros = config_bool(config, "zero_point", true);
    recipe->usual = (Scheme){METHOD_AWQ, .format = {CODE_INT4, SCALE_F16, group, has_zeros}};
    add_names(recipe->rules, config, config_array(config, "modules_to_not_convert"), MATCH_PART, PLAIN);
}

static void check_compressed_format(Config config) {
    config_choice(config, "format",
                  CHOICES("pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
                          "nvfp4-pack-quantized", "mixed-precision", "dense"));
}

static bool has_group_order(Config weights) {
    if (json_is_boolean(config_find(weights, "actorder"))) return config_bool(weights, "actorder", false);
    return config_choice(weights, "actorder", CHOICES("weight", "static", "group", "dynamic")) >= 2;
}

static Scheme compressed_scheme(Config group, ScaleType model_type) {
    check_compressed_format(group);
    Config weights = config_object(group, "weights");
    if (!weights.object) return PLAIN;
    Scheme scheme = {METHOD_COMPRESSED, .reordered = has_group_order(weights)};
    scheme.format = (MatrixFormat){read_width(weights, "num_bits", 8), model_type,
                                   read_group(weights, "group_size", 0), false};
    read_block(weights, "block_structure", &scheme);
    if (config_choice(weights, "type", CHOICES("int", "float")) == 0)
        scheme.format.has_zeros = !config_bool(weights, "symmetric", true);
    else if (scheme.format.code == CODE_INT8)
        scheme.format.code = CODE_FP8;
    else
        scheme.format = NVFP4;
    return scheme;
}

/* Adds the entries of one kind. Modules are named in lower case, and classes are not. */
static void add_targets(Rules *rules, Config config, const char *key, MatchKind wanted, Scheme scheme) {
    const json_t *list = config_array(config, key);
    for (size_t i = 0; i < json_array_size(list); i++) {
        const char *text = name_at(config, list, i);
        bool is_class = text[0] >= 'A' && text[0] <= 'Z';
        MatchKind kind = starts_with(text, "re:") ? MATCH_REGEX : is_class ? MATCH_CLASS : MATCH_NAME;
        if (kind == wanted) rules_add(rules, config, kind, kind == MATCH_REGEX ? text + 3 : text, scheme);
    }
}

static void read_compressed(Recipe *recipe, Config config, ScaleType model_type) {
    check_compressed_format(config);
    Config sparsity = config_object(config, "sparsity_config");
    if (json_object_size(sparsity.object) && strcmp(config_string(sparsity, "format", ""), "dense") != 0)
        config_fail(config, "\"sparsity_config\" asks for sparse storage, which is not supported; use a "
                            "checkpoint without it");
    if (json_object_size(config_object(config, "transform_config").object))
        config_fail(config, "\"transform_config\" asks for rotations, which are not supported; use a "
                            "checkpoint without them");
    recipe->packs_head = recipe->packs_embedding = true;

    static const MatchKind precedence[] = {MATCH_NAME, MATCH_REGEX, MATCH_CLASS};
    for (size_t i = 0; i < COUNT_OF(precedence); i++)
        add_targets(recipe->rules, config, "ignore", precedence[i], PLAIN);
    Config groups = config_object(config, "config_groups");
    for (size_t i = 0; i < COUNT_OF(precedence); i++) {
        const char *key;
        json_t *value;
        json_object_foreach((json_t *)groups.object, key, value) {
            Config group = config_object(groups, key);
            add_targets(recipe->rules, group, "targets", precedence[i], compressed_scheme(group, model_type));
        }
    }
}

static void read_fp8(Recipe *recipe, Config config) {
    config_choice(config, "fmt", CHOICES("e4m3"));
    recipe->usual = (Scheme){METHOD_FP8, .format = {CODE_FP8, SCALE_F32, 0, false}};
    read_block(config, "weight_block_size", &recipe->usual);
    const char *excluded = config_spelling(config, "ignored_layers", "modules_to_not_convert");
    add_names(recipe->rules, config, config_array(config, excluded), MATCH_NAME, PLAIN);
}

static Scheme modelopt_scheme(Config config) {
    enum { FP8, FP8_BY_CHANNEL, FP4, FP4_WEIGHTS, MIXED };
    int algorithm =
        config_choice(config, "quant_algo",
                      CHOICES("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"));
    if (algorithm == MIXED || !config_find(config, "quant_algo")) return PLAIN;
    MatrixFormat fp8 = {CODE_FP8, SCALE_F32, 0, false};
    return (Scheme){METHOD_MODELOPT, .format = algorithm >= FP4 ? NVFP4 : fp8};
}

static void read_modelopt(Recipe *recipe, Config config) {
    if (config_find(config, "quantization")) config = config_object(config, "quantization");
    recipe->usual = modelopt_scheme(config);
    recipe->packs_head = true;
    const json_t *excluded = config_array(config, config_spelling(config, "exclude_modules", "ignore"));
    for (size_t i = 0; i < json_array_size(excluded); i++) {
        const char *text = name_at(config, excluded, i);
        rules_add(recipe->rules, config, strchr(text, '*') ? MATCH_GLOB : MATCH_NAME, text, PLAIN);
    }
    Config layers = config_object(config, "quantized_layers");
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)layers.object, key, value) {
        rules_add(recipe->rules, config, MATCH_NAME, key, modelopt_scheme(config_object(layers, key)));
    }
}

static void read_settings(Recipe *recipe, Config config, Method method, Config model) {
    if (method == METHOD_NONE || config_find(config, "quant_method"))
        method = METHOD_GPTQ + config_choice(config, "quant_method",
                                             CHOICES("gptq", "awq", "compressed-tensors", "fp8", "modelopt"));
    const char *dtype = config_string(model, config_spelling(model, "dtype", "torch_dtype"), "");
    switch (method) {
    case METHOD_GPTQ: read_gptq(recipe, config); break;
    case METHOD_AWQ: read_awq(recipe, config); break;
    case METHOD_COMPRESSED:
        read_compressed(recipe, config, strcmp(dtype, "float16") == 0 ? SCALE_F16 : SCALE_BF16);
        break;
    case METHOD_FP8: read_fp8(recipe, config); break;
    case METHOD_MODELOPT: read_modelopt(recipe, config); break;
    case METHOD_NONE: break;
    }
}

static void read_side_file(Recipe *recipe, Config model, const char *folder) {
    static const struct {
        const char *file;
        Method method;
    } sides[] = {{"quantize_config.json", METHOD_GPTQ},
                 {"quant_config.json", METHOD_AWQ},
                 {"hf_quant_config.json", METHOD_MODELOPT}};
    for (size_t i = 0; i < COUNT_OF(sides) && config_ok(model); i++) {
        json_t *settings = config_read(folder, sides[i].file, true, model.error);
        if (!settings) continue;
        read_settings(recipe, (Config){settings, sides[i].file, model.error}, sides[i].method, model);
        json_decref(settings);
        return;
    }
}

/* For settings without "quant_method", which early versions of each tool wrote. */
static Method implied_method(Config config) {
    if (config_find(config, "quant_algo") || config_find(config, "quantization")) return METHOD_MODELOPT;
    if (config_find(config, "config_groups")) return METHOD_COMPRESSED;
    if (config_find(config, "desc_act")) return METHOD_GPTQ;
    if (!config_find(config, "quant_method"))
        config_fail(config,
                    "the quantization settings have no \"quant_method\"; use a checkpoint in GPTQ, AWQ, "
                    "compressed-tensors, FP8 or NVFP4");
    return METHOD_NONE;
}

Recipe *recipe_open(Config model, const char *folder) {
    Recipe *recipe = xcalloc(1, sizeof *recipe);
    recipe->rules = rules_open();
    Config config = config_object(model, config_spelling(model, "quantization_config", "compression_config"));
    if (json_object_size(config.object))
        read_settings(recipe, config, implied_method(config), model);
    else
        read_side_file(recipe, model, folder);
    if (config_ok(model)) return recipe;
    recipe_close(recipe);
    return NULL;
}

Scheme recipe_scheme(Recipe *recipe, const char *module, Role role) {
    if (role == ROLE_ROUTER || (role == ROLE_HEAD && !recipe->packs_head) ||
        (role == ROLE_EMBEDDING && !recipe->packs_embedding) ||
        (role == ROLE_LINEAR && recipe->only && !rules_match(recipe->only, module, role)))
        return PLAIN;
    const Scheme *scheme = rules_match(recipe->rules, module, role);
    return scheme ? *scheme : recipe->usual;
}

bool recipe_is_gptq_v2(const Recipe *recipe) { return recipe->gptq_v2; }

void recipe_close(Recipe *recipe) {
    if (!recipe) return;
    rules_close(recipe->rules);
    if (recipe->only) rules_close(recipe->only);
    free(recipe);
}
