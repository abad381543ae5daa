#include "checkpoint/settings.h"

#include "base/memory.h"

enum { MAX_GROUP = 1 << 24 };

const char *settings_name(Config config, const json_t *list, size_t index) {
    const json_t *entry = json_array_get(list, index);
    if (json_is_string(entry)) return json_string_value(entry);
    config_fail(config, "a list of modules holds %s, expected strings; correct it", json_type_name(entry));
    return "";
}

void settings_add_names(Rules *rules, Config config, const json_t *list, MatchKind kind, Scheme scheme) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *entry = json_array_get(list, i);
        if (json_is_array(entry))
            settings_add_names(rules, config, entry, kind, scheme);
        else
            rules_add(rules, config, kind, settings_name(config, list, i), scheme);
    }
}

CodeType settings_code(Config config, const char *key, int usual_bits) {
    int bits = config_int(config, key, usual_bits, 1, 32);
    if (bits != 4 && bits != 8)
        config_fail(config, "\"%s\" is %d, which is not supported; use a 4-bit or an 8-bit checkpoint", key,
                    bits);
    return bits == 8 ? CODE_INT8 : CODE_INT4;
}

int settings_group(Config config, const char *key, int fallback) {
    int group = config_int(config, key, fallback, -1, MAX_GROUP);
    return MAX(group, 0);
}

void settings_block(Config config, const char *key, Scheme *scheme) {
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

void settings_refuse_rotation(Config config) {
    static const char *const keys[] = {"rotation", "rotation_config", "spinquant_config", "hadamard_config"};
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        const json_t *value = config_find(config, keys[i]);
        if (json_is_true(value) || json_string_length(value) || json_object_size(value))
            config_fail(
                config,
                "\"%s\" asks to rotate activations, which is not supported; use a checkpoint that was "
                "quantized without it",
                keys[i]);
    }
}
