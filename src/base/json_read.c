#include "base/json.h"

#include <string.h>

#include "base/utf8.h"

static bool starts_with(const char *text, size_t size, const char *prefix) {
    return size >= strlen(prefix) && memcmp(text, prefix, strlen(prefix)) == 0;
}

bool json_check_source(Buffer *text, const char *path, Error *error) {
    if (starts_with(text->data, text->size, "version https://git-lfs"))
        return error_set(
            error, "%s is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder", path);
    if (starts_with(text->data, text->size, "\xEF\xBB\xBF")) buffer_consume(text, 3);
    size_t line = 1;
    for (size_t at = 0; at < text->size;) {
        uint32_t code;
        size_t length = utf8_decode(text->data + at, text->size - at, &code);
        if (utf8_is_broken(text->data + at, length, code))
            return error_set(error, "%s is not UTF-8 text (line %zu); save it as UTF-8 or download it again",
                             path, line);
        line += code == '\n';
        at += length;
    }
    return true;
}

bool json_read_source(Buffer *text, const char *path, Error *error) {
    CHECK(text->size == 0);
    return buffer_read_file(text, path, error) && json_check_source(text, path, error);
}

json_t *json_read_file(const char *path, Error *error) {
    Buffer text = {0};
    json_t *value = NULL;
    if (json_read_source(&text, path, error)) {
        Error cause;
        value = json_read_text(text.data, text.size, &cause);
        if (!value) error_format(error, "%s: %s; repair the file or download it again", path, cause.message);
    }
    buffer_free(&text);
    return value;
}

bool json_is_word(const json_t *value, const char *word) {
    return json_is_string(value) && json_string_length(value) == strlen(word) &&
           strcmp(json_string_value(value), word) == 0;
}

const char *json_type_name(const json_t *value) {
    static const char *const names[] = {
        [JSON_OBJECT] = "an object",   [JSON_ARRAY] = "an array", [JSON_STRING] = "a string",
        [JSON_INTEGER] = "an integer", [JSON_REAL] = "a number",  [JSON_TRUE] = "a boolean",
        [JSON_FALSE] = "a boolean",    [JSON_NULL] = "null",
    };
    return value ? names[json_typeof(value)] : "nothing";
}

/* Every value but the outermost follows a comma or an opening bracket. */
size_t json_count_values(const char *text, size_t size) {
    size_t count = 0;
    bool quoted = false;
    for (size_t at = 0; at < size; at++) {
        if (text[at] == '"') quoted = !quoted;
        if (quoted)
            at += text[at] == '\\';
        else
            count += text[at] == ',' || text[at] == '[' || text[at] == '{';
    }
    return count;
}
