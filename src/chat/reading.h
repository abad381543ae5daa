/* What the readers of messages and of tools share. Private to them.
 *
 * A reader's message starts with the path from where it stands, such as ".role: ", and each caller puts its
 * own step in front. Results are attached before they are filled, so that one release frees them all. */
#pragma once

#include <string.h>

#include "base/json.h"

typedef bool ItemReader(json_t *list, json_t *item, Error *error);

static inline json_t *member(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static inline bool mismatch(Error *error, const char *path, const char *expected, const json_t *found) {
    return error_set(error, "%s: expected %s, found %s", path, expected, json_type_name(found));
}

static inline bool read_list(json_t *list, const json_t *source, const char *path, ItemReader *read,
                             Error *error) {
    if (!json_is_array(source)) return mismatch(error, path, "an array", source);
    for (size_t i = 0; i < json_array_size(source); i++) {
        if (read(list, json_array_get(source, i), error)) continue;
        Error cause = *error;
        return error_set(error, "%s[%zu]%s", path, i, cause.message);
    }
    return true;
}

static inline json_t *add_object(json_t *list) {
    json_t *object = json_object();
    json_array_append_new(list, object);
    return object;
}

static inline json_t *add_member(json_t *object, const char *key, json_t *value) {
    json_object_set_new(object, key, value);
    return value;
}

/* Copies the string that the last step of `path` names. */
static inline bool copy_string(json_t *to, const json_t *from, const char *path, bool required,
                               Error *error) {
    const char *key = strrchr(path, '.') + 1;
    json_t *value = member(from, key);
    if (!value && !required) return true;
    if (!json_is_string(value)) return mismatch(error, path, "a string", json_object_get(from, key));
    json_object_set(to, key, value);
    return true;
}

/* The `function` of a tool or of a call, or its `custom`; or NULL. */
static inline json_t *function_of(const json_t *item, bool *is_custom, Error *error) {
    json_t *type = member(item, "type");
    *is_custom = json_is_word(type, "custom");
    const char *path = *is_custom ? ".custom" : ".function";
    json_t *function = json_object_get(item, path + 1);
    if (!json_is_object(item))
        mismatch(error, "", "an object", item);
    else if (type && !json_is_word(type, path + 1))
        error_format(error, ".type: only 'function' and 'custom' are supported");
    else if (!json_is_object(function))
        mismatch(error, path, "an object", function);
    else
        return function;
    return NULL;
}

ItemReader read_tool; /* a function, in tools.c */
