/* Qwen's calls in XML: <function=NAME><parameter=KEY>VALUE</parameter>...</function></tool_call>, turned into
 * JSON. One line break at each end of a value is markup, and any more belong to it. */
#include "base/memory.h"
#include "chat/lookahead.h"
#include "chat/tools.h"

enum { BEFORE_NAME, NAME, BETWEEN, KEY, BEFORE_VALUE, VALUE, AT_TAG, AFTER_VALUE, AFTER_CALL };

enum { KEY_OPEN, NAME_CLOSE, CALL_CLOSE, VALUE_CLOSE, CALL_OPEN, NAME_OPEN, TAG_COUNT };
static const char *const tags[TAG_COUNT] = {XML_KEY_OPEN,    XML_NAME_CLOSE, "</tool_call>",
                                            XML_VALUE_CLOSE, "<tool_call>",  XML_NAME_OPEN};

static ReadStatus pass_tag(TaggedCall *call, Reader *reader, int tag, int state) {
    reader->at += strlen(tags[tag]);
    return tagged_call_move(call, reader, state);
}

/* A call that the limit cut before its name is dropped; its markup is not an answer. */
static ReadStatus give_up(Reader *reader, bool at_end) {
    if (!at_end || !reader->cut || reader->tentative) return READ_TEXT;
    reader->at = reader->text.size;
    return READ_DONE;
}

static ReadStatus read_before_name(TaggedCall *call, Reader *reader) {
    if (!reader_skip_space(reader)) return READ_WAIT;
    Match match = reader_match(reader, reader->at, tags[NAME_OPEN]);
    if (match == MATCH_WAIT) return READ_WAIT;
    if (match == MATCH_YES) return pass_tag(call, reader, NAME_OPEN, NAME);
    size_t left = reader->text.size - reader->at;
    return give_up(reader, strncmp(tags[NAME_OPEN], reader->text.data + reader->at, left) == 0);
}

/* Moves to the end of a name or a key: its ">", or what shows that this is missing. False to wait. */
static bool pass_word(Reader *reader) {
    for (; reader->at < reader->text.size; reader->at++)
        if (strchr("<>\n", reader->text.data[reader->at])) return true;
    return reader->ended;
}

static ReadStatus read_name(TaggedCall *call, Reader *reader) {
    if (!pass_word(reader)) return READ_WAIT;
    if (reader->at == reader->text.size) return give_up(reader, true);
    const char *name = reader->text.data + call->start;
    size_t size = reader->at - call->start;
    const json_t *tool = reader_find_tool(reader, name, size, false);
    bool is_closed = reader->text.data[reader->at] == '>';
    bool has_mark = reader_match(reader, reader->text_start, tags[NAME_OPEN]) == MATCH_NO;
    if (is_closed ? !reader_accepts_name(reader, name, size) : !tool) return READ_TEXT;
    /* After such a slip, no grammar would have held the arguments to a strict tool's schema. */
    if (tool_is_strict(tool) && !(is_closed && has_mark)) return READ_TEXT;
    tagged_call_begin(call, reader, tool, name, size);
    return tagged_call_move(call, reader, BETWEEN);
}

/* A model that ends its turn here, or opens the next call, has only forgotten the closing tags. */
static ReadStatus read_between(TaggedCall *call, Reader *reader) {
    int tag = reader_find(reader, tags, TAG_COUNT);
    if (tag == MARK_WAIT) return READ_WAIT;
    if (tag == NO_MARK) return tagged_call_end(reader, reader->cut);
    if (tag == CALL_OPEN || tag == NAME_OPEN) return tagged_call_end(reader, false);
    pass_tag(call, reader, tag, tag == KEY_OPEN ? KEY : tag == NAME_CLOSE ? AFTER_CALL : BETWEEN);
    if (tag == NAME_CLOSE || tag == CALL_CLOSE) tagged_call_end(reader, false);
    return tag == CALL_CLOSE ? READ_DONE : READ_ON;
}

static ReadStatus read_key(TaggedCall *call, Reader *reader) {
    if (!pass_word(reader)) return READ_WAIT;
    if (reader->at == reader->text.size) return tagged_call_end(reader, true);
    char end = reader->text.data[reader->at];
    if (end == '<') return tagged_call_move(call, reader, BETWEEN);
    arguments_begin_value(&call->arguments, &reader->call->text, reader->text.data + call->start,
                          reader->at - call->start);
    reader->at += end == '>';
    call->quotes_call = false;
    return tagged_call_move(call, reader, BEFORE_VALUE);
}

static ReadStatus read_before_value(TaggedCall *call, Reader *reader) {
    Match match = reader_match(reader, reader->at, "\n");
    if (match == MATCH_WAIT) return READ_WAIT;
    reader->at += match == MATCH_YES;
    return tagged_call_move(call, reader, VALUE);
}

static ReadStatus end_value(TaggedCall *call, Reader *reader) {
    arguments_end_value(&call->arguments, &reader->call->text, true);
    return tagged_call_move(call, reader, BETWEEN);
}

/* Whether the call goes on here, although the value's closing tag has not come: with a key of the tool's, or
 * with its own end, after which the output ends or calls a declared tool. */
static bool call_goes_on(const TaggedCall *call, Lookahead *ahead) {
    if (lookahead_mark(ahead, tags[KEY_OPEN]))
        return lookahead_awaited_key(ahead, &call->arguments) && lookahead_mark(ahead, ">");
    lookahead_mark(ahead, tags[NAME_CLOSE]);
    lookahead_mark(ahead, tags[CALL_CLOSE]);
    return lookahead_end(ahead) || (!call->quotes_call && lookahead_mark(ahead, tags[CALL_OPEN]) &&
                                    lookahead_mark(ahead, tags[NAME_OPEN]) && lookahead_declared_tool(ahead));
}

static ReadStatus read_tag_in_value(TaggedCall *call, Reader *reader) {
    int tag = reader_which(reader, tags, TAG_COUNT);
    if (!call->arguments.shaped && tag < VALUE_CLOSE) {
        Lookahead ahead = lookahead_from(reader);
        bool ends = call_goes_on(call, &ahead);
        if (ahead.waits) return READ_WAIT;
        if (ends) return end_value(call, reader);
    }
    call->quotes_call |= tag == CALL_OPEN || tag == NAME_OPEN;
    reader->at += strlen(tags[tag]);
    call->state = tag == VALUE_CLOSE && !arguments_in_shaped_json(&call->arguments) ? AFTER_VALUE : VALUE;
    return READ_ON;
}

/* The closing tag is part of the value unless the call goes on after it. */
static ReadStatus read_after_value(TaggedCall *call, Reader *reader) {
    if (!reader_skip_space(reader)) return READ_WAIT;
    int tag = reader_which(reader, tags, VALUE_CLOSE);
    if (tag == MARK_WAIT) return READ_WAIT;
    if (tag != NO_MARK || reader->at == reader->text.size) return end_value(call, reader);
    call->state = VALUE;
    return READ_ON;
}

/* The white space stays for the parser unless the closing mark follows. */
static ReadStatus read_after_call(const TaggedCall *call, Reader *reader) {
    if (!reader_skip_space(reader)) return READ_WAIT;
    Match match = reader_match(reader, reader->at, tags[CALL_CLOSE]);
    if (match == MATCH_WAIT) return READ_WAIT;
    reader->at = match == MATCH_YES ? reader->at + strlen(tags[CALL_CLOSE]) : call->start;
    return READ_DONE;
}

ReadStatus xml_call_step(TaggedCall *call, Reader *reader) {
    switch (call->state) {
    case BEFORE_NAME: return read_before_name(call, reader);
    case NAME: return read_name(call, reader);
    case BETWEEN: return read_between(call, reader);
    case KEY: return read_key(call, reader);
    case BEFORE_VALUE: return read_before_value(call, reader);
    case VALUE: return tagged_call_read_value(call, reader, tags, TAG_COUNT, AT_TAG);
    case AT_TAG: return read_tag_in_value(call, reader);
    case AFTER_VALUE: return read_after_value(call, reader);
    default: return read_after_call(call, reader);
    }
}
