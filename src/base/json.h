/* JSON in and out. jansson holds parsed values; reading and writing are done here, writing because replies
 * are streamed without building a tree and prompts must spell numbers as Python does. Safe on any thread. */
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

/* Parses what Python's json.loads does, keeping key order; the caller releases the result with json_decref.
 * Strings may hold NUL. What jansson cannot store is approximated: an integer past int64 becomes a real,
 * Infinity the largest double, NaN null, and half a surrogate pair U+FFFD. It refuses a key with a NUL, and a
 * number too large for a double. The message gives the line and column. */
json_t *json_read_text(const char *text, size_t size, Error *error);

/* Parsed, a value can take a hundred times the room of its text. So a client's JSON is counted first, and so
 * is the JSON inside its strings. */
enum { JSON_MAX_VALUES = 1 << 21 };
size_t json_count_values(const char *text, size_t size);

/* Lets a caller read one member of the outermost object itself. `read` gets the text from the value's start
 * on, and returns the value's length, or 0 to leave it to the parser. A member that it took becomes null. */
typedef struct {
    const char *key;
    size_t (*read)(void *context, const char *text, size_t size);
    void *context;
} JsonShortcut;

/* As json_read_text. `shortcut` may be NULL. */
json_t *json_read_with(const char *text, size_t size, const JsonShortcut *shortcut, Error *error);

static inline bool json_is_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t';
}

/* As json_read_text for a file, which may start with a UTF-8 byte order mark. The message names the path, and
 * a Git LFS pointer if that is what was found. */
json_t *json_read_file(const char *path, Error *error);

/* Reads a UTF-8 file into the empty `text`, without its byte order mark and with the same messages. */
bool json_read_source(Buffer *text, const char *path, Error *error);
bool json_check_source(Buffer *text, const char *path, Error *error); /* for one that is already read */

/* Whether `value`, which may be NULL, is exactly this string. */
bool json_is_word(const json_t *value, const char *word);

/* A member that is a string, or else "". */
static inline const char *json_member_text(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static inline bool json_member_is_true(const json_t *object, const char *key) {
    return json_is_true(json_object_get(object, key));
}

/* "an object", "a string", "null" and so on, for messages. NULL is "nothing". */
const char *json_type_name(const json_t *value);

/* The options of Python's json.dumps. Zeroed, it is the compact form used on the wire. */
typedef struct {
    const char *item_separator, *key_separator; /* NULL: "," and ":" */
    const char *indent;                         /* one level; NULL keeps everything on one line */
    bool ensure_ascii;
    bool sort_keys; /* for json_write_value */
    bool allow_nan; /* NaN and Infinity by name; otherwise null */
} JsonStyle;

/* Appends one value to `out`, placing the separators. Set `out`, perhaps `style`, and zero the rest:
 *
 *     JsonWriter json = {.out = &buffer};
 *     json_begin_object(&json, NULL);
 *     json_write_string(&json, "id", id);
 *     json_end_object(&json);
 *
 * `key` is the member's name inside an object. It is NULL elsewhere, and after json_write_key. */
typedef struct {
    Buffer *out;
    JsonStyle style;
    int depth;
    bool after_item, after_key;
} JsonWriter;

void json_begin_object(JsonWriter *json, const char *key);
void json_end_object(JsonWriter *json);
void json_begin_array(JsonWriter *json, const char *key);
void json_end_array(JsonWriter *json);

/* Bytes that are not UTF-8 become U+FFFD, in keys too. */
void json_write_key(JsonWriter *json, const char *key, size_t size);
void json_write_string(JsonWriter *json, const char *key, const char *text); /* NULL is null */
void json_write_text(JsonWriter *json, const char *key, const char *text, size_t size);

void json_write_null(JsonWriter *json, const char *key);
void json_write_raw(JsonWriter *json, const char *key, const char *value); /* already JSON */
void json_write_bool(JsonWriter *json, const char *key, bool value);
void json_write_int(JsonWriter *json, const char *key, int64_t value);
void json_write_float(JsonWriter *json, const char *key, float value); /* the fewest digits for a float */
void json_write_double(JsonWriter *json, const char *key, double value);
void json_write_value(JsonWriter *json, const char *key, const json_t *value); /* NULL is null */

/* A finite double as Python's repr spells it: the fewest digits that read back as the same value. */
void json_format_double(Buffer *out, double value);
