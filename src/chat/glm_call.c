/* GLM's calls: NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>...</tool_call>, turned into JSON.
 *
 * Quantized models leave a tag out, or write one for another. Such a slip is mended where it has one sensible
 * reading. Inside a value any tag may also be quoted, so there the schema and what follows must bear it out.
 */
#include "base/memory.h"
#include "chat/argument_types.h"
#include "chat/lookahead.h"
#include "chat/tools.h"

enum { BEFORE_NAME, NAME, BETWEEN, KEY, AFTER_KEY, VALUE, AT_TAG, AFTER_VALUE };

/* The first four are the arguments' tags. */
enum { KEY_OPEN, KEY_CLOSE, VALUE_OPEN, VALUE_CLOSE, CALL_OPEN, CALL_CLOSE, TAG_COUNT };
static const char *const tags[TAG_COUNT] = {GLM_KEY_OPEN,    GLM_KEY_CLOSE, GLM_VALUE_OPEN,
                                            GLM_VALUE_CLOSE, "<tool_call>", "</tool_call>"};

static ReadStatus pass_tag(TaggedCall *call, Reader *reader, int tag, int state) {
    reader->at += strlen(tags[tag]);
    return tagged_call_move(call, reader, state);
}

static size_t trimmed_size(const char *text, size_t size) {
    while (size && is_space(text[size - 1])) size--;
    return size;
}

/* The tool of a name that ran into its first key, as in "editpath" or "edit path". A tool that declares the
 * key goes before one that does not, and a longer name before a shorter one. */
static const json_t *split_name(const Reader *reader, const char *text, size_t size, size_t *name_size) {
    const json_t *tools = reader->options->tools, *best = NULL;
    size_t best_rank = 0;
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *tool = json_object_get(json_array_get(tools, i), "function");
        const json_t *name = json_object_get(tool, "name");
        size_t length = json_string_length(name), key = length;
        if (length >= size || memcmp(json_string_value(name), text, length) != 0) continue;
        while (is_space(text[key])) key++;
        bool declared = argument_is_declared(json_object_get(tool, "parameters"), text + key, size - key);
        size_t rank = length + (declared ? size : 0);
        if (rank <= best_rank) continue;
        best = tool;
        best_rank = rank;
        *name_size = length;
    }
    return best;
}

/* Moves to the end of the name. False if its words show that the opening mark was only mentioned, so that the
 * stream need not wait any longer. */
static bool pass_name(const TaggedCall *call, Reader *reader) {
    const char *text = reader->text.data, *name = text + call->start;
    for (; reader->at < reader->text.size && text[reader->at] != '<'; reader->at++) {
        size_t size = reader->at - call->start + 1;
        if (size > 1 && is_space(name[size - 2]) && !is_space(name[size - 1]) &&
            !reader_find_tool(reader, name, size, true) &&
            !reader_find_tool(reader, name, trimmed_size(name, size - 1), false))
            return false;
    }
    return true;
}

static ReadStatus read_name(TaggedCall *call, Reader *reader) {
    if (!pass_name(call, reader)) return READ_TEXT;
    int tag = reader_which(reader, tags, TAG_COUNT);
    if (tag == MARK_WAIT) return READ_WAIT;
    const char *name = reader->text.data + call->start;
    size_t size = trimmed_size(name, reader->at - call->start), name_size = size;
    bool at_end = reader->at == reader->text.size;
    if (at_end && reader->cut)
        return !reader->tentative && reader_find_tool(reader, name, size, true) ? READ_DONE : READ_TEXT;
    const json_t *tool = reader_find_tool(reader, name, size, false);
    if (!tool && (tag == KEY_CLOSE || tag == VALUE_OPEN)) tool = split_name(reader, name, size, &name_size);
    bool is_call;
    if (tag == KEY_OPEN || tag == CALL_CLOSE)
        is_call = reader_accepts_name(reader, name, size);
    else if (tag == NO_MARK || tag == CALL_OPEN)
        is_call = tool && (at_end || (tag == CALL_OPEN && !reader->tentative));
    else /* after a slip here, no grammar would have held the arguments to a strict tool's schema */
        is_call = tool && !tool_is_strict(tool);
    if (!is_call) return READ_TEXT;
    call->spaced = memchr(name, '\n', reader->at - call->start);
    tagged_call_begin(call, reader, tool, name, name_size);
    call->start += name_size;
    call->state = BETWEEN;
    return READ_ON;
}

/* Takes the text from `start` up to the reader. */
static ReadStatus take_key(TaggedCall *call, const Reader *reader) {
    call->key_start = call->start;
    call->key_closed = false;
    call->key_size = trimmed_size(reader->text.data + call->start, reader->at - call->start);
    return tagged_call_move(call, reader, AFTER_KEY);
}

static bool has_words(const TaggedCall *call, const Reader *reader) {
    return trimmed_size(reader->text.data + call->start, reader->at - call->start);
}

/* A model that ends its turn here, or opens the next call, has only forgotten the closing mark. */
static ReadStatus read_between(TaggedCall *call, Reader *reader) {
    int tag = reader_find(reader, tags, TAG_COUNT);
    if (tag == MARK_WAIT) return READ_WAIT;
    if (tag == NO_MARK) return tagged_call_end(reader, reader->cut);
    if ((tag == KEY_CLOSE || tag == VALUE_OPEN) && has_words(call, reader)) return take_key(call, reader);
    if (tag == CALL_OPEN) {
        Lookahead ahead = lookahead_from(reader);
        bool closes = lookahead_mark(&ahead, tags[CALL_OPEN]) && lookahead_end(&ahead);
        if (ahead.waits) return READ_WAIT;
        if (!closes) return tagged_call_end(reader, false);
    }
    pass_tag(call, reader, tag, tag == KEY_OPEN ? KEY : BETWEEN);
    return tag >= CALL_OPEN ? tagged_call_end(reader, false) : READ_ON;
}

static ReadStatus read_key(TaggedCall *call, Reader *reader) {
    int tag = reader_find(reader, tags, TAG_COUNT);
    if (tag == MARK_WAIT) return READ_WAIT;
    if (tag == NO_MARK) return tagged_call_end(reader, true);
    if (tag >= CALL_OPEN) return tagged_call_move(call, reader, BETWEEN);
    if (tag != KEY_CLOSE && !has_words(call, reader)) return pass_tag(call, reader, tag, KEY);
    return take_key(call, reader);
}

/* Passes any one of the arguments' tags, and returns it; or NO_MARK. */
static int any_tag(Lookahead *ahead) {
    for (int tag = 0; tag < CALL_OPEN; tag++)
        if (lookahead_mark(ahead, tags[tag])) return tag;
    return NO_MARK;
}

/* Whether a key of the tool's follows, with at most one of its tags wrong or missing. */
static bool key_follows(const TaggedCall *call, Lookahead *ahead, bool needs_tag) {
    int open = any_tag(ahead);
    if ((needs_tag && open != KEY_OPEN) || !lookahead_awaited_key(ahead, &call->arguments)) return false;
    int close = any_tag(ahead);
    return close == KEY_CLOSE || (open == KEY_OPEN && close == VALUE_OPEN);
}

/* At the tag that ended the key. A key without a value is left out. The value starts after its opening tag,
 * or else after the last of any others. */
static ReadStatus read_after_key(TaggedCall *call, Reader *reader) {
    if (!reader_skip_space(reader)) return READ_WAIT;
    if (reader->at == reader->text.size) return tagged_call_end(reader, true);
    int tag = reader_which(reader, tags, TAG_COUNT);
    if (tag == MARK_WAIT) return READ_WAIT;
    if (tag >= CALL_OPEN) return tagged_call_move(call, reader, BETWEEN);
    Lookahead ahead = lookahead_from(reader);
    if (tag != NO_MARK) ahead.at += strlen(tags[tag]);
    bool is_next_key = tag == KEY_OPEN && lookahead_word(&ahead) && lookahead_mark(&ahead, tags[KEY_CLOSE]);
    bool ends_key = tag == VALUE_OPEN && !call->key_closed && lookahead_mark(&ahead, tags[VALUE_OPEN]);
    if (ahead.waits) return READ_WAIT;
    if (is_next_key) return tagged_call_move(call, reader, BETWEEN);
    call->key_closed = true;
    if (tag != NO_MARK) pass_tag(call, reader, tag, AFTER_KEY);
    if (tag != NO_MARK && (tag != VALUE_OPEN || ends_key)) return READ_ON;
    arguments_begin_value(&call->arguments, &reader->call->text, reader->text.data + call->key_start,
                          call->key_size);
    call->quotes_call = false;
    return tagged_call_move(call, reader, VALUE);
}

/* After a call's closing mark: whether the output ends, or goes on with a call to a declared tool. */
static bool only_calls_follow(const TaggedCall *call, Lookahead *ahead) {
    if (lookahead_end(ahead)) return true;
    if (call->quotes_call || !lookahead_mark(ahead, tags[CALL_OPEN]) || !lookahead_declared_tool(ahead))
        return false;
    return lookahead_mark(ahead, tags[KEY_OPEN]) ||
           (lookahead_mark(ahead, tags[CALL_CLOSE]) &&
            (lookahead_end(ahead) || lookahead_mark(ahead, tags[CALL_OPEN])));
}

/* Whether the call goes on here, although the value's closing tag has not come. */
static bool call_goes_on(const TaggedCall *call, Lookahead *ahead) {
    if (lookahead_mark(ahead, tags[CALL_CLOSE])) return only_calls_follow(call, ahead);
    return key_follows(call, ahead, true);
}

static ReadStatus read_tag_in_value(TaggedCall *call, Reader *reader) {
    int tag = reader_which(reader, tags, TAG_COUNT);
    bool ends = false;
    if (!call->arguments.shaped && tag != VALUE_CLOSE && tag != CALL_OPEN) {
        Lookahead ahead = lookahead_from(reader);
        ends = call_goes_on(call, &ahead);
        if (!ends && tag != CALL_CLOSE) { /* it may stand for the closing tag */
            ahead.at = reader->at + strlen(tags[tag]);
            ends = call_goes_on(call, &ahead);
        }
        if (ahead.waits) return READ_WAIT;
    }
    if (ends) {
        arguments_end_value(&call->arguments, &reader->call->text, call->spaced);
        return tagged_call_move(call, reader, BETWEEN);
    }
    call->quotes_call |= tag == CALL_OPEN;
    reader->at += strlen(tags[tag]);
    call->state = tag == VALUE_CLOSE && !arguments_in_shaped_json(&call->arguments) ? AFTER_VALUE : VALUE;
    return READ_ON;
}

/* The closing tag is part of the value unless the call goes on after it. */
static ReadStatus read_after_value(TaggedCall *call, Reader *reader) {
    if (!reader_skip_space(reader)) return READ_WAIT;
    int tag = reader_which(reader, tags, TAG_COUNT);
    if (tag == MARK_WAIT) return READ_WAIT;
    bool ends = tag == KEY_OPEN || tag == CALL_CLOSE || reader->at == reader->text.size;
    if (!ends && !call->arguments.shaped) {
        Lookahead ahead = lookahead_from(reader);
        if (tag == CALL_OPEN) {
            ends = only_calls_follow(call, &ahead);
            ahead.at = reader->at + strlen(tags[tag]);
            ends = ends || lookahead_end(&ahead);
        } else {
            ends = key_follows(call, &ahead, false);
        }
        if (ahead.waits) return READ_WAIT;
    }
    if (!ends) {
        call->state = VALUE;
        return READ_ON;
    }
    arguments_end_value(&call->arguments, &reader->call->text, false);
    return tagged_call_move(call, reader, BETWEEN);
}

ReadStatus glm_call_step(TaggedCall *call, Reader *reader) {
    switch (call->state) {
    case BEFORE_NAME: return reader_skip_space(reader) ? tagged_call_move(call, reader, NAME) : READ_WAIT;
    case NAME: return read_name(call, reader);
    case BETWEEN: return read_between(call, reader);
    case KEY: return read_key(call, reader);
    case AFTER_KEY: return read_after_key(call, reader);
    case VALUE: return tagged_call_read_value(call, reader, tags, TAG_COUNT, AT_TAG);
    case AT_TAG: return read_tag_in_value(call, reader);
    default: return read_after_value(call, reader);
    }
}
