#include "checkpoint/recipe.h"

#include <stdio.h>

#include "checkpoint/formats.h"

static const WeightFormat *named_format(Config config) {
    const char *method = config_string(config, "quant_method", ""), *usual_names[FORMAT_COUNT + 1] = {0};
    for (int i = 0; i < FORMAT_COUNT; i++) {
        usual_names[i] = FORMATS[i]->quant_methods[0];
        for (const char *const *name = FORMATS[i]->quant_methods; *name; name++)
            if (strcasecmp(*name, method) == 0) return FORMATS[i];
    }
    return FORMATS[config_choice(config, "quant_method", usual_names)]; /* which refuses it */
}

/* `format` stands unless the settings name one. */
static void read_settings(Recipe *recipe, Config config, const WeightFormat *format) {
    if (config_find(config, "quant_method")) format = named_format(config);
    settings_refuse_rotation(config);
    format->read_settings(recipe, config);
}

/* GPTQModel goes by its own file, which may say more than config.json does. */
static void check_gptq_file(Config model, const char *folder) {
    Error unused;
    json_t *settings = config_read(folder, GPTQ_FORMAT.side_file, true, &unused);
    settings_refuse_rotation((Config){settings, GPTQ_FORMAT.side_file, model.error});
    json_decref(settings);
}

static void read_side_file(Recipe *recipe, Config model, const char *folder) {
    for (int i = 0; i < FORMAT_COUNT && config_ok(model); i++) {
        const char *file = FORMATS[i]->side_file;
        json_t *settings = file ? config_read(folder, file, true, model.error) : NULL;
        if (!settings) continue;
        read_settings(recipe, (Config){settings, file, model.error}, FORMATS[i]);
        json_decref(settings);
        return;
    }
}

/* Any, if no key tells. The last row wins, because later tools took over keys of earlier ones. */
static const WeightFormat *implied_format(Config config) {
    for (int i = FORMAT_COUNT - 1; i >= 0; i--)
        for (const char *const *key = FORMATS[i]->telltale_keys; key && *key; key++)
            if (config_find(config, *key)) return FORMATS[i];
    if (!config_find(config, "quant_method"))
        config_fail(config,
                    "the quantization settings have no \"quant_method\"; use a checkpoint in GPTQ, AWQ, "
                    "AutoRound, compressed-tensors, FP8 or NVFP4");
    return FORMATS[0];
}

Recipe *recipe_open(Config model, const char *folder) {
    Recipe *recipe = xcalloc(1, sizeof *recipe);
    const char *dtype = config_string(model, config_spelling(model, "dtype", "torch_dtype"), "");
    recipe->plain_code = strcmp(dtype, "float16") == 0 ? CODE_F16 : CODE_BF16;
    recipe->rules = rules_open();
    Config config = config_object(model, config_spelling(model, "quantization_config", "compression_config"));
    if (json_object_size(config.object))
        read_settings(recipe, config, implied_format(config));
    else
        read_side_file(recipe, model, folder);
    if (recipe->usual.method == &GPTQ_FORMAT) check_gptq_file(model, folder);
    if (config_ok(model)) return recipe;
    recipe_close(recipe);
    return NULL;
}

/* GLM-5.3-Flash's settings list what they leave alone by the names of a model without a vision tower. */
static bool is_excluded_as_text_model(Recipe *recipe, const char *module, Role role) {
    static const char STEM[] = "model.language_model.";
    if (strncmp(module, STEM, strlen(STEM)) != 0) return false;
    char name[256];
    snprintf(name, sizeof name, "model.%s", module + strlen(STEM));
    const Scheme *scheme = rules_match(recipe->rules, name, role);
    return scheme && !scheme->method;
}

Scheme recipe_scheme(Recipe *recipe, const char *module, Role role) {
    if (role == ROLE_ROUTER || (role == ROLE_HEAD && !recipe->packs_head) ||
        (role == ROLE_EMBEDDING && !recipe->packs_embedding) ||
        (role == ROLE_LINEAR && recipe->only && !rules_match(recipe->only, module, role)))
        return PLAIN_SCHEME;
    const Scheme *scheme = rules_match(recipe->rules, module, role);
    if (scheme) return *scheme;
    return is_excluded_as_text_model(recipe, module, role) ? PLAIN_SCHEME : recipe->usual;
}

void recipe_close(Recipe *recipe) {
    if (!recipe) return;
    rules_close(recipe->rules);
    if (recipe->only) rules_close(recipe->only);
    free(recipe);
}
