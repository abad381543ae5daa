#include "chat/arguments.h"

#include <string.h>

#include "chat/argument_types.h"
#include "chat/python_literal.h"

static void start_string(Arguments *arguments, Buffer *out) {
    arguments->is_string = true;
    buffer_putc(out, '"');
    json_escape(out, buffer_text(&arguments->raw), arguments->raw.size);
}

void arguments_begin_value(Arguments *arguments, Buffer *out, const char *key, size_t size) {
    for (; size && is_space(*key); size--) key++;
    while (size && is_space(key[size - 1])) size--;
    buffer_truncate(&arguments->key, 0);
    buffer_append(&arguments->key, key, size);
    if (!arguments->given) arguments->given = json_object();
    json_object_setn_new_nocheck(arguments->given, key, size, json_null());
    buffer_puts(out, out->size > 1 ? ",\"" : "\"");
    json_escape(out, key, size);
    buffer_puts(out, "\":");
    arguments->types = argument_types(arguments->schema, arguments->key.data, NULL);
    arguments->is_string = false;
    arguments->is_broken = false;
    arguments->scan = (JsonScan){0};
    buffer_truncate(&arguments->raw, 0);
    buffer_truncate(&arguments->value, 0);
    if (arguments->types == TYPE_STRING) start_string(arguments, out);
}

/* A string is written bare, so quotes are part of it. */
static unsigned types_starting_with(char byte) {
    switch (byte) {
    case '"': return 0;
    case '{': return TYPE_OBJECT;
    case '[': return TYPE_ARRAY;
    case 't':
    case 'f': return TYPE_BOOLEAN;
    case 'n': return TYPE_NULL;
    default: return TYPE_INTEGER | TYPE_FRACTION;
    }
}

static bool may_be_python(const Arguments *arguments) {
    if (arguments->shaped) return false;
    if (!(arguments->types & TYPE_STRING)) return true;
    const Buffer *raw = &arguments->raw;
    return arguments->python_words && arguments->types != TYPE_ANY && raw->size &&
           (strncmp("True", raw->data, raw->size) == 0 || strncmp("False", raw->data, raw->size) == 0 ||
            strncmp("None", raw->data, raw->size) == 0);
}

static void scan_byte(Arguments *arguments, char byte) {
    Scanned scanned = json_scan(&arguments->scan, byte);
    if (scanned == SCANNED_SPACE) return;
    buffer_putc(&arguments->value, byte);
    arguments->is_broken =
        scanned >= SCANNED_CONTROL || !(arguments->types & types_starting_with(arguments->value.data[0]));
}

/* A value is held for as long as it may be of another type: sent earlier, it could not become a string. */
static void add_text(Arguments *arguments, Buffer *out, const char *text, size_t size) {
    size_t at = 0;
    for (; at < size && !arguments->is_string; at++) {
        buffer_putc(&arguments->raw, text[at]);
        if (!arguments->is_broken) scan_byte(arguments, text[at]);
        if (arguments->is_broken && !may_be_python(arguments)) start_string(arguments, out);
    }
    json_escape(out, text + at, size - at);
}

static void release_break(Arguments *arguments, Buffer *out) {
    if (arguments->holds_break) add_text(arguments, out, "\n", 1);
    arguments->holds_break = false;
}

void arguments_add(Arguments *arguments, Buffer *out, const char *text, size_t size) {
    if (!size) return;
    release_break(arguments, out);
    arguments->holds_break = text[size - 1] == '\n';
    add_text(arguments, out, text, size - arguments->holds_break);
}

/* Of `value`, which is whole JSON. misread_values in grammar/schema/tagged.c must agree with this. */
static bool has_allowed_type(const Arguments *arguments) {
    const Buffer *text = &arguments->value;
    if (!(arguments->types & types_starting_with(text->data[0]))) return false;
    if (text->data[0] == '{' || text->data[0] == '[') return true;
    Error error;
    json_t *value = json_read_text(text->data, text->size, &error);
    unsigned types = arguments->types & TYPE_STRING
                         ? argument_types(arguments->schema, arguments->key.data, value)
                         : arguments->types;
    bool allowed = value && types & argument_type_of(value);
    json_decref(value);
    return allowed;
}

/* Whether the held text is a whole value in either spelling. If so, `value` has it as JSON. */
static bool settle_value(Arguments *arguments) {
    if (!arguments->is_broken && json_scan_is_whole(&arguments->scan)) return true;
    buffer_truncate(&arguments->value, 0);
    return may_be_python(arguments) &&
           python_literal_to_json(&arguments->value, buffer_text(&arguments->raw), arguments->raw.size);
}

void arguments_end_value(Arguments *arguments, Buffer *out, bool drops_last_break) {
    if (drops_last_break) arguments->holds_break = false;
    release_break(arguments, out);
    if (!arguments->is_string && settle_value(arguments) && has_allowed_type(arguments)) {
        buffer_append(out, arguments->value.data, arguments->value.size);
        return;
    }
    if (!arguments->is_string) start_string(arguments, out);
    buffer_putc(out, '"');
}

void arguments_cut_value(Arguments *arguments, Buffer *out) {
    release_break(arguments, out);
    if (arguments->is_string) return;
    if (arguments->is_broken)
        start_string(arguments, out);
    else
        buffer_append(out, buffer_text(&arguments->value), arguments->value.size);
}

bool arguments_in_shaped_json(const Arguments *arguments) {
    return arguments->shaped && !(arguments->types & TYPE_STRING) && !arguments->is_string &&
           !json_scan_is_whole(&arguments->scan);
}

bool arguments_await(const Arguments *arguments, const char *key, size_t size) {
    return !json_object_getn(arguments->given, key, size) &&
           argument_is_declared(arguments->schema, key, size);
}

void arguments_free(Arguments *arguments) {
    json_decref(arguments->given);
    buffer_free(&arguments->key);
    buffer_free(&arguments->raw);
    buffer_free(&arguments->value);
    *arguments = (Arguments){0};
}
