#include "chat/call_reader.h"

#include "base/memory.h"

int reader_which(const Reader *reader, const char *const *marks, size_t count) {
    int result = NO_MARK;
    for (size_t i = 0; i < count; i++) {
        Match match = reader_match(reader, reader->at, marks[i]);
        if (match == MATCH_YES) return (int)i;
        if (match == MATCH_WAIT) result = MARK_WAIT;
    }
    return result;
}

int reader_find(Reader *reader, const char *const *marks, size_t count) {
    for (; reader->at < reader->text.size; reader->at++) {
        if (reader->text.data[reader->at] != '<') continue; /* every mark starts so */
        int found = reader_which(reader, marks, count);
        if (found != NO_MARK) return found;
    }
    return reader->ended ? NO_MARK : MARK_WAIT;
}

bool reader_skip_space(Reader *reader) {
    while (reader->at < reader->text.size && is_space(reader->text.data[reader->at])) reader->at++;
    return reader->at < reader->text.size || reader->ended;
}

const json_t *reader_find_tool(const Reader *reader, const char *name, size_t size, bool as_prefix) {
    const json_t *tools = reader->options->tools;
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = json_object_get(json_array_get(tools, i), "function");
        const json_t *declared = json_object_get(function, "name");
        size_t length = json_string_length(declared);
        if ((as_prefix ? length >= size : length == size) &&
            memcmp(json_string_value(declared), name, size) == 0)
            return function;
    }
    return NULL;
}

bool reader_accepts_name(const Reader *reader, const char *name, size_t size) {
    if (reader_find_tool(reader, name, size, false)) return true;
    bool has_letter = false;
    for (size_t i = 0; i < size; i++) {
        unsigned char byte = (unsigned char)name[i];
        if (byte <= ' ' || strchr("\"'`{}", byte)) return false;
        has_letter |= byte >= 'A';
    }
    return has_letter && !reader->tentative;
}

void reader_begin_call(Reader *reader, const char *name, size_t size) {
    Turn *turn = reader->options->single_call && reader->turn->call_count ? &reader->dropped : reader->turn;
    Buffer copy = {0};
    buffer_append(&copy, name, size);
    turn_add_call(turn, copy.data, reader->id_seed);
    buffer_free(&copy);
    reader->call = turn_last(turn);
}

void reader_end_call(Reader *reader, bool cut) {
    reader->call->cut = cut;
    reader->call->closed = true;
    reader->call = NULL;
}
