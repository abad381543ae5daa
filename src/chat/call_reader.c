#include "chat/call_reader.h"

#include "base/memory.h"
#include "chat/tools.h"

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
    return tools_find(reader->options->tools, name, size, as_prefix);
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
