/* JSON in C strings, written with ' for " to stay readable. */
#pragma once

#include <string.h>

#include "base/json.h"
#include "base/memory.h"

/* The caller frees the result. */
static inline char *requote(const char *quoted) {
    char *text = xstrdup(quoted);
    for (char *at = text; (at = strchr(at, '\''));) *at = '"';
    return text;
}

/* The text must be valid. The caller releases the result. */
static inline json_t *parse_quoted(const char *quoted) {
    char *text = requote(quoted);
    json_t *value = json_loads(text, 0, NULL);
    CHECK(value);
    free(text);
    return value;
}
