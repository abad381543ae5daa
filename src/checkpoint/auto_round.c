/* AutoRound's own settings, over tensors in the layout of GPTQ or of AWQ. */
#include <fnmatch.h>

#include "checkpoint/formats.h"

enum { USUAL_GROUP = 128 };

/* Early versions called it "backend". */
static const WeightFormat *read_packing(Recipe *recipe, Config config) {
    enum { FIRST_WITH_TRUE_ZEROS = 3, FIRST_AWQ = 5 };
    int packing = config_choice(config, config_spelling(config, "packing_format", "backend"),
                                CHOICES("auto_round:auto_gptq", "auto_round:gptq", "auto", "auto_round",
                                        "auto_round:gptqmodel", "auto_round:auto_awq", "auto_round:awq"));
    recipe->gptq_v2 = packing >= FIRST_WITH_TRUE_ZEROS;
    return packing >= FIRST_AWQ ? &AWQ_FORMAT : &GPTQ_FORMAT;
}

/* What `config` leaves out stays as in `scheme`. */
static Scheme read_scheme(Config config, Scheme scheme) {
    int usual_bits = code_bits(scheme.format.code);
    if (config_int(config, "bits", usual_bits, 1, 32) >= 16) return PLAIN_SCHEME;
    config_choice(config, "data_type", CHOICES("int", "int_sym", "int_asym"));
    settings_refuse_rotation(config);
    scheme.format.code = settings_code(config, "bits", usual_bits);
    scheme.format.group = settings_group(config, "group_size", scheme.format.group);
    scheme.format.has_zeros =
        !config_bool(config, "sym", !scheme.format.has_zeros) || scheme.method == &AWQ_FORMAT;
    return scheme;
}

/* Such keys run to thousands, and need no search. */
static bool is_whole_name(const char *key) {
    return !key[strcspn(key, "*+?^$()[]{}|\\")] &&
           (fnmatch("model.*layers.*_proj*", key, 0) == 0 || fnmatch("model.*layers.*.gate", key, 0) == 0 ||
            strcmp(key, "lm_head") == 0);
}

/* A key is a module's name, or a regular expression that may match anywhere in one. Names come first. */
static void add_exceptions(Recipe *recipe, Config exceptions, Scheme usual) {
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)exceptions.object, key, value) {
        rules_add(recipe->rules, exceptions, MATCH_NAME, key,
                  read_scheme(config_object(exceptions, key), usual));
    }
    json_object_foreach((json_t *)exceptions.object, key, value) {
        if (is_whole_name(key)) continue;
        char *search = xasprintf(".*(?:%s)", key);
        Error unused = {0}; /* as in AutoRound, a key that is no expression matches nothing */
        rules_add(recipe->rules, (Config){NULL, "", &unused}, MATCH_REGEX, search,
                  read_scheme(config_object(exceptions, key), usual));
        free(search);
    }
}

static void read_settings(Recipe *recipe, Config config) {
    Scheme usual = {read_packing(recipe, config), .format = {CODE_INT4, SCALE_F16, USUAL_GROUP, false}};
    recipe->usual = read_scheme(config, usual);
    add_exceptions(recipe, config_object(config, "extra_config"),
                   recipe->usual.method ? recipe->usual : usual);
    recipe->packs_head = rules_match(recipe->rules, "lm_head", ROLE_HEAD);
}

const WeightFormat AUTO_ROUND_FORMAT = {
    .quant_methods = CHOICES("auto-round", "auto_round", "intel/auto-round"),
    .side_file = "quantization_config.json",
    .read_settings = read_settings,
};
