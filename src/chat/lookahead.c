#include "chat/lookahead.h"

enum { MAX_SPACES = 16, MAX_WORD_BYTES = 256 };

/* False at the end of the output so far. */
static bool has_byte(Lookahead *ahead) {
    if (ahead->at < ahead->reader->text.size) return true;
    ahead->waits |= !ahead->reader->ended;
    return false;
}

static void skip_space(Lookahead *ahead) {
    size_t limit = ahead->at + MAX_SPACES;
    while (ahead->at < limit && has_byte(ahead) && is_space(ahead->reader->text.data[ahead->at])) ahead->at++;
}

/* Passes a name or a key, and returns its start. */
static const char *pass_word(Lookahead *ahead, size_t *size) {
    const char *text = ahead->reader->text.data;
    skip_space(ahead);
    size_t start = ahead->at;
    while (ahead->at < start + MAX_WORD_BYTES && has_byte(ahead) && !strchr("<> \t\r\n", text[ahead->at]))
        ahead->at++;
    *size = ahead->at - start;
    return text + start;
}

bool lookahead_mark(Lookahead *ahead, const char *mark) {
    skip_space(ahead);
    Match match = reader_match(ahead->reader, ahead->at, mark);
    ahead->waits |= match == MATCH_WAIT;
    if (match == MATCH_YES) ahead->at += strlen(mark);
    return match == MATCH_YES;
}

bool lookahead_word(Lookahead *ahead) {
    size_t size;
    pass_word(ahead, &size);
    return size;
}

bool lookahead_awaited_key(Lookahead *ahead, const Arguments *arguments) {
    size_t size;
    const char *key = pass_word(ahead, &size);
    return !ahead->waits && arguments_await(arguments, key, size);
}

bool lookahead_declared_tool(Lookahead *ahead) {
    size_t size;
    const char *name = pass_word(ahead, &size);
    return !ahead->waits && reader_find_tool(ahead->reader, name, size, false);
}

bool lookahead_end(Lookahead *ahead) {
    skip_space(ahead);
    return !has_byte(ahead) && ahead->reader->ended && !ahead->reader->cut;
}
