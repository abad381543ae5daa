#include "server/fields.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"

json_t *fields_parse(const Buffer *body, IdArrays *prompt_ids, Refusal *refusal) {
    size_t mark = strncmp(buffer_text(body), "\xEF\xBB\xBF", 3) == 0 ? 3 : 0; /* of a file sent as it is */
    const char *text = buffer_text(body) + mark;
    size_t size = body->size - mark;
    if (size > JSON_MAX_VALUES && json_count_values(text, size) > JSON_MAX_VALUES) {
        refusal_set(refusal, 413, NULL, "The body holds more than %d JSON values; split the request.",
                    JSON_MAX_VALUES);
        return NULL;
    }
    Error error;
    JsonShortcut shortcut = {"prompt", id_arrays_read, prompt_ids};
    json_t *value = json_read_with(text, size, prompt_ids ? &shortcut : NULL, &error);
    if (json_is_object(value)) return value;
    refusal_set(refusal, 400, NULL, "The body must be a JSON object in UTF-8; found %s",
                value ? json_type_name(value) : error.message);
    json_decref(value);
    return NULL;
}

/* Numbers and the starts of strings are shown. All else is named, since it can be of any size. */
static void reject(const Fields *fields, const char *name, const char *expected, const json_t *found) {
    Buffer path = {0}, shown = {0};
    if (fields->path) buffer_printf(&path, "%s.", fields->path);
    buffer_puts(&path, name);
    if (json_is_number(found))
        json_write_value(&(JsonWriter){.out = &shown}, NULL, found);
    else if (json_is_string(found))
        buffer_printf(&shown, "\"%.40s\"", json_string_value(found));
    else
        buffer_puts(&shown, json_type_name(found));
    refusal_set_field(fields->refusal, path.data, "expected %s, found %s", expected, shown.data);
    buffer_free(&path);
    buffer_free(&shown);
}

bool field_mismatch(const Fields *fields, const char *name, const char *expected) {
    reject(fields, name, expected, json_object_get(fields->object, name));
    return false;
}

json_t *field_value(const Fields *fields, const char *name) {
    json_t *value = json_object_get(fields->object, name);
    return json_is_null(value) ? NULL : value;
}

bool field_bool(const Fields *fields, const char *name, bool fallback) {
    const json_t *value = field_value(fields, name);
    if (json_is_boolean(value)) return json_is_true(value);
    if (value) reject(fields, name, "true or false", value);
    return fallback;
}

/* Clients in languages with one type of number write 5 as 5.0. */
static bool read_integer(const json_t *value, int64_t min, int64_t max, int64_t *result) {
    double real = json_real_value(value);
    if (json_is_integer(value))
        *result = json_integer_value(value);
    else if (json_is_real(value) && real == floor(real) && fabs(real) < 0x1p63)
        *result = (int64_t)real;
    else
        return false;
    return *result >= min && *result <= max;
}

int64_t field_int(const Fields *fields, const char *name, int64_t min, int64_t max, int64_t fallback) {
    const json_t *value = field_value(fields, name);
    int64_t result;
    if (!value) return fallback;
    if (read_integer(value, min, max, &result)) return result;
    char expected[80];
    snprintf(expected, sizeof expected, "an integer from %" PRId64 " to %" PRId64, min, max);
    reject(fields, name, expected, value);
    return fallback;
}

double field_number(const Fields *fields, const char *name, double min, double max, double fallback) {
    const json_t *value = field_value(fields, name);
    if (!value) return fallback;
    double result = json_number_value(value);
    if (json_is_number(value) && result >= min && result <= max) return result;
    char expected[80];
    snprintf(expected, sizeof expected, "a number from %g to %g", min, max);
    reject(fields, name, expected, value);
    return fallback;
}

const char *field_string(const Fields *fields, const char *name) {
    const json_t *value = field_value(fields, name);
    const char *text = json_string_value(value);
    if (text && strlen(text) == json_string_length(value)) return text;
    if (value) reject(fields, name, text ? "text without NUL characters" : "a string", value);
    return NULL;
}

json_t *field_required_text(const Fields *fields, const char *name) {
    json_t *value = field_value(fields, name);
    if (json_is_string(value)) return value;
    field_mismatch(fields, name, "a string");
    return NULL;
}

json_t *field_text(const Fields *fields, const char *name) {
    return field_value(fields, name) ? field_required_text(fields, name) : NULL;
}

bool field_is(const Fields *fields, const char *name, const char *word) {
    return json_is_word(field_value(fields, name), word);
}

Fields field_object(const Fields *fields, const char *name) {
    json_t *value = field_value(fields, name);
    if (value && !json_is_object(value)) reject(fields, name, "an object", value);
    return (Fields){.object = json_is_object(value) ? value : NULL, .path = name, .refusal = fields->refusal};
}

bool fields_read_tokens(const Fields *fields, const char *name, const json_t *list, int vocab,
                        TokenList *tokens) {
    if (!json_is_array(list)) {
        reject(fields, name, "an array of token ids", list);
        return false;
    }
    RESERVE(tokens->ids, tokens->capacity, tokens->count + json_array_size(list) + 1);
    for (size_t i = 0; i < json_array_size(list); i++) {
        int64_t id;
        if (!read_integer(json_array_get(list, i), 0, vocab - 1, &id)) {
            char expected[80];
            snprintf(expected, sizeof expected, "a token id in the vocabulary (0 to %d) at index %zu",
                     vocab - 1, i);
            reject(fields, name, expected, json_array_get(list, i));
            return false;
        }
        tokens->ids[tokens->count++] = (int32_t)id;
    }
    return true;
}

/* Clients often send a feature's field with the value that turns it off. */
static bool asks_for_nothing(const json_t *value) {
    return !value || json_is_false(value) || (json_is_string(value) && !json_string_length(value)) ||
           (json_is_array(value) && !json_array_size(value));
}

void fields_refuse_unsupported(const Fields *fields, const char *const *names) {
    for (; *names; names++)
        if (!asks_for_nothing(field_value(fields, *names)))
            refusal_set_field(fields->refusal, *names, "this version does not support it; leave it out");
}
