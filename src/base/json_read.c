#include "base/json.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"

static bool starts_with(const char *text, size_t size, const char *prefix) {
    return size >= strlen(prefix) && memcmp(text, prefix, strlen(prefix)) == 0;
}

/* The code unit that a \u escape at the start of the text names; or 0. */
static unsigned long escaped_unit(const char *text, size_t size) {
    char digits[5] = {0};
    if (size < 6 || !starts_with(text, size, "\\u")) return 0;
    memcpy(digits, text + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? strtoul(digits, NULL, 16) : 0;
}

static bool is_surrogate(unsigned long unit, unsigned long first) {
    return unit >= first && unit < first + 0x400;
}

/* JavaScript cuts strings inside a surrogate pair, and JSON can spell the half that is left. */
static size_t respell_string(Buffer *out, const char *text, size_t size) {
    enum { HIGH = 0xD800, LOW = 0xDC00, ESCAPE_BYTES = 6 };
    size_t at = 1, copied = 0;
    while (at < size && text[at] != '"') {
        unsigned long unit = text[at] == '\\' ? escaped_unit(text + at, size - at) : 0;
        if (!is_surrogate(unit, HIGH) && !is_surrogate(unit, LOW)) {
            at += text[at] == '\\' ? 2 : 1;
            continue;
        }
        at += ESCAPE_BYTES;
        if (is_surrogate(unit, HIGH) && is_surrogate(escaped_unit(text + at, size - at), LOW)) {
            at += ESCAPE_BYTES;
            continue;
        }
        buffer_append(out, text + copied, at - ESCAPE_BYTES - copied);
        buffer_puts(out, "\\ufffd");
        copied = at;
    }
    size_t length = at < size ? at + 1 : size;
    buffer_append(out, text + copied, length - copied);
    return length;
}

static size_t respell_number(Buffer *out, const char *text, size_t size) {
    size_t length = 0, start = out->size;
    while (length < size && text[length] && strchr("0123456789+-.eE", text[length])) length++;
    buffer_append(out, text, length);
    char *end;
    errno = 0;
    (void)strtoll(out->data + start, &end, 10);
    if (errno == ERANGE && *end == 0) buffer_puts(out, ".0");
    return length;
}

/* Copies the text, spelling the numbers and strings that only Python reads in a way that jansson does. */
static void respell(Buffer *out, const char *text, size_t size) {
    for (size_t at = 0, length; at < size; at += length) {
        const char *token = text + at;
        if (*token == '-' || (*token >= '0' && *token <= '9')) {
            length = respell_number(out, token, size - at);
        } else if (starts_with(token, size - at, "Infinity")) {
            length = strlen("Infinity");
            buffer_puts(out, "1.7976931348623157e308");
        } else if (starts_with(token, size - at, "NaN")) {
            length = strlen("NaN");
            buffer_puts(out, "null");
        } else if (*token == '"') {
            length = respell_string(out, token, size - at);
        } else {
            length = 1;
            buffer_putc(out, *token);
        }
    }
}

json_t *json_read_text(const char *text, size_t size, Error *error) {
    const size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL;
    json_error_t fault;
    json_t *value = json_loadb(size ? text : "", size, flags, &fault);
    if (!value) { /* Such values are rare, so only a failed parse pays for the copy. */
        Buffer plain = {0};
        respell(&plain, text, size);
        value = json_loadb(buffer_text(&plain), plain.size, flags, &fault);
        buffer_free(&plain);
    }
    if (!value)
        error_format(error, "invalid JSON at line %d, column %d: %s", fault.line, fault.column, fault.text);
    return value;
}

bool json_read_source(Buffer *text, const char *path, Error *error) {
    CHECK(text->size == 0);
    if (!buffer_read_file(text, path, error)) return false;
    if (starts_with(text->data, text->size, "version https://git-lfs"))
        return error_set(
            error, "%s is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder", path);
    if (starts_with(text->data, text->size, "\xEF\xBB\xBF")) buffer_consume(text, 3);
    size_t line = 1;
    for (size_t at = 0; at < text->size;) {
        uint32_t code;
        size_t length = utf8_decode(text->data + at, text->size - at, &code);
        if (code == UTF8_REPLACEMENT && !starts_with(text->data + at, length, "\xEF\xBF\xBD"))
            return error_set(error, "%s is not UTF-8 text (line %zu); save it as UTF-8 or download it again",
                             path, line);
        line += code == '\n';
        at += length;
    }
    return true;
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
