/* Calls written as JSON objects with a name and arguments: one, or several in an array or after each other.
 */
#include "base/memory.h"
#include "chat/call_reader.h"

enum { BETWEEN, OBJECT, BROKEN };
enum { MEMBER_KEY, MEMBER_NAME, MEMBER_ARGUMENTS, MEMBER_OTHER };

static void reset_object(JsonCalls *calls) {
    bool after_call = calls->after_call;
    json_calls_reset(calls);
    calls->after_call = after_call;
}

static void begin_call(const JsonCalls *calls, Reader *reader) {
    reader_begin_call(reader, json_string_value(calls->name), json_string_length(calls->name));
}

static ReadStatus end_call(JsonCalls *calls, Reader *reader, bool cut) {
    reader_end_call(reader, cut);
    calls->after_call = true;
    reset_object(calls);
    reader->text_start = reader->at;
    return READ_ON;
}

/* A call that the limit cut before its name is dropped; its markup is not an answer. */
static ReadStatus give_up(const Reader *reader) {
    return reader->at == reader->text.size && reader->cut && !reader->tentative ? READ_DONE : READ_TEXT;
}

static ReadStatus read_between(JsonCalls *calls, Reader *reader) {
    const char *close = reader->options->calls->close;
    if (!reader_skip_space(reader)) return READ_WAIT;
    char byte = reader->text.data[reader->at];
    if (byte == '{') {
        calls->state = OBJECT;
        return READ_ON;
    }
    if (byte && strchr(calls->after_call ? ",;]}" : "[", byte)) {
        reader->at++;
        if (calls->after_call) reader->text_start = reader->at;
        return READ_ON;
    }
    if (!calls->after_call) return give_up(reader);
    Match match = reader_match(reader, reader->at, close);
    if (match == MATCH_WAIT) return READ_WAIT;
    if (match == MATCH_NO) return READ_TEXT;
    reader->at += strlen(close);
    return READ_DONE;
}

static bool is_key(const JsonCalls *calls, const char *key) {
    return calls->piece.size == strlen(key) + 2 && memcmp(calls->piece.data + 1, key, strlen(key)) == 0;
}

/* False if the object is an answer in JSON, which should stream instead of waiting here. */
static bool take_key(JsonCalls *calls, const Reader *reader) {
    const CallMarkup *markup = reader->options->calls;
    calls->member = MEMBER_OTHER;
    if (is_key(calls, markup->name_key) && !calls->name)
        calls->member = MEMBER_NAME;
    else if ((is_key(calls, "arguments") || is_key(calls, "parameters")) && !calls->has_arguments)
        calls->member = MEMBER_ARGUMENTS;
    return calls->member != MEMBER_OTHER || calls->name || is_key(calls, "type") ||
           !(markup->bare && reader->tentative);
}

/* Arguments that came before the name, or not as an object. Models imitate the API, where they are a string.
 */
static void keep_arguments(JsonCalls *calls, const json_t *value) {
    calls->has_arguments = true;
    if (json_is_string(value))
        buffer_append(&calls->arguments, json_string_value(value), json_string_length(value));
    else if (!json_is_null(value))
        buffer_append(&calls->arguments, calls->piece.data, calls->piece.size);
}

/* False for a name that makes no call. */
static bool take_value(JsonCalls *calls, const Reader *reader) {
    int member = calls->member;
    calls->member = MEMBER_KEY;
    if (member != MEMBER_NAME && member != MEMBER_ARGUMENTS) return true;
    Error error;
    json_t *value = json_read_text(calls->piece.data, calls->piece.size, &error);
    if (member == MEMBER_NAME) {
        calls->name = value;
        return json_is_string(value) &&
               reader_accepts_name(reader, json_string_value(value), json_string_length(value));
    }
    keep_arguments(calls, value);
    json_decref(value);
    return true;
}

static ReadStatus end_object(JsonCalls *calls, Reader *reader) {
    if (reader->call) return end_call(calls, reader, false);
    if (!calls->name) return READ_TEXT;
    begin_call(calls, reader);
    if (!calls->arguments.size) buffer_puts(&calls->arguments, "{}");
    buffer_append(&reader->call->text, calls->arguments.data, calls->arguments.size);
    return end_call(calls, reader, false);
}

/* A comma, a colon or a brace of the call's own object. */
static ReadStatus take_mark(JsonCalls *calls, Reader *reader, char byte) {
    bool ok = byte == ':' ? take_key(calls, reader) : take_value(calls, reader);
    buffer_truncate(&calls->piece, 0);
    if (!ok) return READ_TEXT;
    return byte == '}' ? end_object(calls, reader) : READ_ON;
}

static void take_byte(JsonCalls *calls, Reader *reader, char byte, Scanned scanned) {
    if (calls->member == MEMBER_ARGUMENTS && calls->name && !calls->piece.size && byte == '{') {
        begin_call(calls, reader);
        calls->streaming = calls->has_arguments = true;
        calls->member = MEMBER_OTHER;
    }
    Buffer *out = calls->streaming ? &reader->call->text : &calls->piece;
    if (scanned == SCANNED_CONTROL) /* a line break in a file's text, most often */
        json_escape(out, &byte, 1);
    else
        buffer_putc(out, byte);
    if (calls->scan.depth == 1) calls->streaming = false;
}

static ReadStatus read_object(JsonCalls *calls, Reader *reader) {
    if (reader->at == reader->text.size) {
        if (!reader->ended) return READ_WAIT;
        return reader->call ? end_call(calls, reader, calls->streaming) : give_up(reader);
    }
    char byte = reader->text.data[reader->at];
    int depth = calls->scan.depth;
    Scanned scanned = json_scan(&calls->scan, byte);
    if (scanned == SCANNED_BAD) {
        calls->state = BROKEN;
        return reader->call ? READ_ON : READ_TEXT;
    }
    reader->at++;
    if (scanned == SCANNED_MARK && depth <= 1 && calls->scan.depth <= 1)
        return take_mark(calls, reader, byte);
    if (scanned != SCANNED_SPACE) take_byte(calls, reader, byte, scanned);
    return READ_ON;
}

/* The call has begun, so its broken arguments go out as written, for the agent to report to the model. */
static ReadStatus read_broken(JsonCalls *calls, Reader *reader) {
    const char *marks[] = {reader->options->calls->close, reader->options->calls->open};
    size_t start = reader->at;
    int found = reader_find(reader, marks, COUNT_OF(marks));
    if (calls->streaming) buffer_append(&reader->call->text, reader->text.data + start, reader->at - start);
    if (found == MARK_WAIT) return READ_WAIT;
    return end_call(calls, reader, found == NO_MARK && calls->streaming && reader->cut);
}

ReadStatus json_calls_read(JsonCalls *calls, Reader *reader) {
    ReadStatus status;
    do
        status = calls->state == BETWEEN  ? read_between(calls, reader)
                 : calls->state == OBJECT ? read_object(calls, reader)
                                          : read_broken(calls, reader);
    while (status == READ_ON);
    return status;
}

void json_calls_reset(JsonCalls *calls) {
    buffer_free(&calls->piece);
    buffer_free(&calls->arguments);
    json_decref(calls->name);
    *calls = (JsonCalls){0};
}
