#include "checkpoint/config.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <strings.h>
#include <sys/stat.h>

#include "base/memory.h"

json_t *config_read(const char *folder, const char *file, bool optional, Error *error) {
    char *path = xasprintf("%s/%s", folder, file);
    struct stat status;
    /* A link to nowhere is a damaged download, not an absent file. */
    bool absent = lstat(path, &status) != 0 && errno == ENOENT;
    if (absent && !optional)
        error_format(
            error,
            "%s has no %s; give the folder that holds a checkpoint in Hugging Face's layout, or its id",
            folder, file);
    json_t *value = absent ? NULL : json_read_file(path, error);
    if (value && !json_is_object(value)) {
        error_format(error, "%s holds %s, expected an object; repair the file or download it again", path,
                     json_type_name(value));
        json_decref(value);
        value = NULL;
    }
    free(path);
    return value;
}

void config_fail(Config config, const char *format, ...) {
    if (!config_ok(config)) return;
    char text[sizeof config.error->message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    error_format(config.error, "%s: %s", config.source, text);
}

const json_t *config_find(Config config, const char *key) {
    const json_t *value = json_object_get(config.object, key);
    return json_is_null(value) ? NULL : value;
}

static void reject(Config config, const char *key, const char *expected) {
    const json_t *value = config_find(config, key);
    Buffer found = {0};
    if (!value || json_is_object(value) || json_is_array(value))
        buffer_puts(&found, value ? json_type_name(value) : "missing");
    else
        json_write_value(&(JsonWriter){.out = &found}, NULL, value);
    bool is_flag = config.source[0] == '-';
    config_fail(config, "\"%s\" is %.100s, expected %s; correct it%s", key, buffer_text(&found), expected,
                is_flag ? "" : " or download the file again");
    buffer_free(&found);
}

static const json_t *find_typed(Config config, const char *key, json_type type, const char *expected) {
    const json_t *value = config_find(config, key);
    if (!value || json_typeof(value) == type) return value;
    reject(config, key, expected);
    return NULL;
}

Config config_object(Config config, const char *key) {
    config.object = find_typed(config, key, JSON_OBJECT, "an object");
    return config;
}

const json_t *config_array(Config config, const char *key) {
    return find_typed(config, key, JSON_ARRAY, "an array");
}

const char *config_string(Config config, const char *key, const char *fallback) {
    const json_t *value = find_typed(config, key, JSON_STRING, "a string");
    return value ? json_string_value(value) : fallback;
}

bool config_bool(Config config, const char *key, bool fallback) {
    const json_t *value = config_find(config, key);
    if (json_is_boolean(value)) return json_is_true(value);
    if (value) reject(config, key, "true or false");
    return fallback;
}

static double read_number(Config config, const char *key, double fallback, double least, double most,
                          bool whole) {
    const json_t *value = config_find(config, key);
    if (!value && fallback != REQUIRED) return fallback;
    double number = json_number_value(value);
    if (json_is_number(value) && number >= least && number <= most && (!whole || number == floor(number)))
        return number;
    char expected[80];
    snprintf(expected, sizeof expected, "%s from %.10g to %.10g", whole ? "an integer" : "a number", least,
             most);
    reject(config, key, expected);
    return least;
}

int config_int(Config config, const char *key, int fallback, int least, int most) {
    return (int)read_number(config, key, fallback, least, most, true);
}

double config_number(Config config, const char *key, double fallback, double least, double most) {
    return read_number(config, key, fallback, least, most, false);
}

int config_choice(Config config, const char *key, const char *const *choices) {
    const char *value = config_string(config, key, choices[0]);
    for (int i = 0; choices[i]; i++)
        if (strcasecmp(value, choices[i]) == 0) return i;
    Buffer list = {0};
    for (int i = 0; choices[i]; i++) buffer_printf(&list, "%s%s", i ? ", " : "", choices[i]);
    config_fail(config, "\"%s\" is \"%.100s\", which is not supported; use a checkpoint with one of: %s", key,
                value, buffer_text(&list));
    buffer_free(&list);
    return 0;
}

const char *config_spelling(Config config, const char *key, const char *other) {
    return !config_find(config, key) && config_find(config, other) ? other : key;
}
