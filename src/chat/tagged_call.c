/* GLM's calls: NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>, turned into JSON. */
#include "base/memory.h"
#include "chat/argument_types.h"
#include "chat/call_reader.h"

enum { BEFORE_NAME, NAME, BETWEEN, KEY, AFTER_KEY, VALUE, AFTER_VALUE };

static const char key_open[] = "<arg_key>", key_close[] = "</arg_key>";
static const char value_open[] = "<arg_value>", value_close[] = "</arg_value>";

static ReadStatus move(TaggedCall *call, const Reader *reader, int state) {
    call->state = state;
    call->start = reader->at;
    return READ_ON;
}

/* What lies between `start` and the reader, without the white space at its end. */
static size_t trimmed_size(const TaggedCall *call, const Reader *reader) {
    size_t end = reader->at;
    while (end > call->start && is_space(reader->text.data[end - 1])) end--;
    return end - call->start;
}

/* The index of the mark that goes on with a call here, as from reader_which. */
static int which_sequel(const Reader *reader) {
    const char *marks[] = {key_open, reader->options->calls->close};
    return reader_which(reader, marks, COUNT_OF(marks));
}

static ReadStatus read_name(TaggedCall *call, Reader *reader) {
    const char *text = reader->text.data, *name = text + call->start;
    for (; reader->at < reader->text.size && text[reader->at] != '<'; reader->at++) {
        /* A second word shows that the tag was only mentioned, and the stream should not wait any longer. */
        size_t size = reader->at - call->start + 1;
        if (size > 1 && is_space(name[size - 2]) && !is_space(name[size - 1]) &&
            !reader_find_tool(reader, name, size, true))
            return READ_TEXT;
    }
    int sequel = which_sequel(reader);
    if (sequel == MARK_WAIT) return READ_WAIT;
    size_t size = trimmed_size(call, reader);
    const json_t *tool = reader_find_tool(reader, name, size, false);
    bool at_end = reader->at == reader->text.size;
    if (at_end && reader->cut)
        return !reader->tentative && reader_find_tool(reader, name, size, true) ? READ_DONE : READ_TEXT;
    if (sequel == NO_MARK ? !at_end || !tool || reader->tentative : !reader_accepts_name(reader, name, size))
        return READ_TEXT;
    call->schema = json_object_get(tool, "parameters");
    reader_begin_call(reader, name, size);
    buffer_putc(&reader->call->text, '{');
    return move(call, reader, BETWEEN);
}

static ReadStatus end_call(Reader *reader, bool cut) {
    if (!cut) buffer_putc(&reader->call->text, '}');
    reader_end_call(reader, cut);
    return READ_DONE;
}

/* A model that ends its turn here has only forgotten the closing mark. */
static ReadStatus read_between(TaggedCall *call, Reader *reader) {
    const char *marks[] = {key_open, reader->options->calls->close};
    int found = reader_find(reader, marks, COUNT_OF(marks));
    if (found == MARK_WAIT) return READ_WAIT;
    if (found == NO_MARK) return end_call(reader, reader->cut);
    reader->at += strlen(marks[found]);
    return marks[found] == key_open ? move(call, reader, KEY) : end_call(reader, false);
}

static ReadStatus read_key(TaggedCall *call, Reader *reader) {
    const char *marks[] = {key_close, value_open, reader->options->calls->close};
    int found = reader_find(reader, marks, COUNT_OF(marks));
    if (found == MARK_WAIT) return READ_WAIT;
    if (found == NO_MARK) return end_call(reader, true);
    while (call->start < reader->at && is_space(reader->text.data[call->start])) call->start++;
    buffer_truncate(&call->key, 0);
    buffer_append(&call->key, reader->text.data + call->start, trimmed_size(call, reader));
    if (marks[found] == key_close) reader->at += strlen(key_close);
    return move(call, reader, AFTER_KEY);
}

static void start_string(TaggedCall *call, Buffer *out) {
    call->is_string = true;
    buffer_putc(out, '"');
    json_escape(out, buffer_text(&call->raw), call->raw.size);
}

static void begin_value(TaggedCall *call, Buffer *out) {
    buffer_puts(out, out->size > 1 ? ",\"" : "\"");
    json_escape(out, call->key.data, call->key.size);
    buffer_puts(out, "\":");
    call->types = argument_types(call->schema, call->key.data, NULL);
    call->is_string = false;
    call->scan = (JsonScan){0};
    buffer_truncate(&call->raw, 0);
    buffer_truncate(&call->value, 0);
    if (call->types == TYPE_STRING) start_string(call, out);
}

/* A key without a value is left out, and a value without its opening tag is taken. */
static ReadStatus read_after_key(TaggedCall *call, Reader *reader) {
    if (!reader_skip_space(reader)) return READ_WAIT;
    if (reader->at == reader->text.size) return end_call(reader, true);
    const char *marks[] = {value_open, key_open, reader->options->calls->close};
    int found = reader_which(reader, marks, COUNT_OF(marks));
    if (found == MARK_WAIT) return READ_WAIT;
    if (found > 0) return move(call, reader, BETWEEN);
    if (found == 0) reader->at += strlen(value_open);
    begin_value(call, &reader->call->text);
    return move(call, reader, VALUE);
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

/* A value is held for as long as it may be JSON of an allowed type: sent earlier, it could not become a
 * string. */
static void add_to_value(TaggedCall *call, Buffer *out, const char *text, size_t size) {
    size_t at = 0;
    for (; at < size && !call->is_string; at++) {
        buffer_putc(&call->raw, text[at]);
        Scanned scanned = json_scan(&call->scan, text[at]);
        if (scanned == SCANNED_SPACE) continue;
        buffer_putc(&call->value, text[at]);
        if (scanned >= SCANNED_CONTROL || !(call->types & types_starting_with(call->value.data[0])))
            start_string(call, out);
    }
    json_escape(out, text + at, size - at);
}

static bool has_allowed_type(const TaggedCall *call) {
    if (!json_scan_is_whole(&call->scan)) return false;
    if (call->value.data[0] == '{' || call->value.data[0] == '[') return true;
    Error error;
    json_t *value = json_read_text(call->value.data, call->value.size, &error);
    unsigned types =
        call->types & TYPE_STRING ? argument_types(call->schema, call->key.data, value) : call->types;
    bool allowed = value && types & argument_type_of(value);
    json_decref(value);
    return allowed;
}

static void end_value(TaggedCall *call, Buffer *out) {
    if (!call->is_string && has_allowed_type(call)) {
        buffer_append(out, call->value.data, call->value.size);
        return;
    }
    if (!call->is_string) start_string(call, out);
    buffer_putc(out, '"');
}

static ReadStatus read_value(TaggedCall *call, Reader *reader) {
    const char *mark = value_close;
    int found = reader_find(reader, &mark, 1);
    add_to_value(call, &reader->call->text, reader->text.data + call->start, reader->at - call->start);
    call->start = reader->at;
    if (found == MARK_WAIT) return READ_WAIT;
    if (found == NO_MARK) {
        if (!call->is_string) buffer_append(&reader->call->text, buffer_text(&call->value), call->value.size);
        return end_call(reader, true);
    }
    reader->at += strlen(value_close);
    call->state = AFTER_VALUE;
    return READ_ON;
}

/* The closing tag is part of the value unless the call goes on after it. */
static ReadStatus read_after_value(TaggedCall *call, Reader *reader) {
    if (reader->options->forced && !(call->types & TYPE_STRING) && !call->is_string &&
        !json_scan_is_whole(&call->scan)) {
        call->state = VALUE;
        return READ_ON;
    }
    if (!reader_skip_space(reader)) return READ_WAIT;
    int sequel = which_sequel(reader);
    if (sequel == MARK_WAIT) return READ_WAIT;
    if (sequel == NO_MARK && reader->at < reader->text.size) {
        call->state = VALUE;
        return READ_ON;
    }
    end_value(call, &reader->call->text);
    return move(call, reader, BETWEEN);
}

static ReadStatus step(TaggedCall *call, Reader *reader) {
    switch (call->state) {
    case BEFORE_NAME: return reader_skip_space(reader) ? move(call, reader, NAME) : READ_WAIT;
    case NAME: return read_name(call, reader);
    case BETWEEN: return read_between(call, reader);
    case KEY: return read_key(call, reader);
    case AFTER_KEY: return read_after_key(call, reader);
    case VALUE: return read_value(call, reader);
    default: return read_after_value(call, reader);
    }
}

ReadStatus tagged_call_read(TaggedCall *call, Reader *reader) {
    ReadStatus status;
    do status = step(call, reader);
    while (status == READ_ON);
    return status;
}

void tagged_call_reset(TaggedCall *call) {
    buffer_free(&call->key);
    buffer_free(&call->raw);
    buffer_free(&call->value);
    *call = (TaggedCall){0};
}
