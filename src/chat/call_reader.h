/* What the parser shares with its readers of calls. Private to them.
 *
 * Each decision waits until enough output has come to settle it, which is why cuts do not matter. Whatever
 * waits on an unbounded run keeps its place, so no byte is read more than a few times. */
#pragma once

#include <string.h>

#include "chat/arguments.h"
#include "chat/parser.h"

typedef struct {
    const ParserOptions *options;
    Buffer text; /* the whole output */
    size_t at;   /* where reading goes on */
    bool ended, cut;

    Turn *turn;
    Turn dropped; /* the calls that `single_call` leaves out */
    uint64_t id_seed;
    Block *call;       /* the open one, or NULL */
    bool tentative;    /* in thinking, or without an opening mark: only a declared tool's name makes a call */
    size_t text_start; /* of what is text after all, if the reader answers READ_TEXT */
} Reader;

typedef enum { MATCH_NO, MATCH_YES, MATCH_WAIT } Match;

/* Whether `mark` stands at `at`. NULL and the empty mark never do. */
static inline Match reader_match(const Reader *reader, size_t at, const char *mark) {
    if (!mark || !*mark) return MATCH_NO;
    size_t size = strlen(mark), left = reader->text.size - at;
    if (memcmp(reader->text.data + at, mark, left < size ? left : size) != 0) return MATCH_NO;
    return left >= size ? MATCH_YES : reader->ended ? MATCH_NO : MATCH_WAIT;
}

enum { NO_MARK = -1, MARK_WAIT = -2 };

/* The index of the mark that stands at `at`, NO_MARK or MARK_WAIT. None may be a prefix of another. */
int reader_which(const Reader *reader, const char *const *marks, size_t count);

/* Moves to the next of the marks and returns its index. Otherwise it moves as far as is safe: NO_MARK at the
 * end of the output, and MARK_WAIT before that. */
int reader_find(Reader *reader, const char *const *marks, size_t count);

/* False if more white space may be coming. */
bool reader_skip_space(Reader *reader);

/* The `function` of the declared tool whose name is this, or with `as_prefix` starts so; or NULL. */
const json_t *reader_find_tool(const Reader *reader, const char *name, size_t size, bool as_prefix);

/* A call to a tool that does not exist is passed on, so that the agent can tell the model. */
bool reader_accepts_name(const Reader *reader, const char *name, size_t size);

void reader_begin_call(Reader *reader, const char *name, size_t size);
void reader_end_call(Reader *reader, bool cut);

typedef enum {
    READ_ON,   /* within a reader: take another step */
    READ_WAIT, /* for more output */
    READ_DONE, /* the markup ends before `at` */
    READ_TEXT, /* no call starts between `text_start` and `at` */
} ReadStatus;

/* Each reader starts zeroed, after the opening mark, and is called until it is done or finds text. */

/* A call with tags around keys and bare values: CALLS_TAGGED or CALLS_XML. */
typedef struct {
    int state;
    size_t start; /* of the name, the key or what the value has not taken yet */
    size_t key_start, key_size;
    bool key_closed;  /* a tag has been passed since the key */
    bool spaced;      /* line breaks stand between the call's parts */
    bool quotes_call; /* the value holds a call's opening mark, so a closing one may belong to that */
    Arguments arguments;
} TaggedCall;

void tagged_call_reset(TaggedCall *call);

/* One step in each of the two markups, which is repeated while it gives READ_ON, and what they share. `tool`
 * is NULL for an undeclared one. */
ReadStatus glm_call_step(TaggedCall *call, Reader *reader);
ReadStatus xml_call_step(TaggedCall *call, Reader *reader);
ReadStatus tagged_call_move(TaggedCall *call, const Reader *reader, int state);
void tagged_call_begin(TaggedCall *call, Reader *reader, const json_t *tool, const char *name, size_t size);
ReadStatus tagged_call_end(Reader *reader, bool cut);

/* Adds the output to the value up to the next of the marks, and moves to `state` there. At the end of the
 * output, the call is left cut. */
ReadStatus tagged_call_read_value(TaggedCall *call, Reader *reader, const char *const *marks, size_t count,
                                  int state);

typedef struct {
    int state, member;
    JsonScan scan;
    Buffer piece; /* the key or the value being read, as compact JSON */
    json_t *name;
    Buffer arguments; /* those that could not be streamed */
    bool streaming, has_arguments;
    bool after_call; /* an earlier object between these marks was one */
} JsonCalls;

ReadStatus json_calls_read(JsonCalls *calls, Reader *reader);
void json_calls_reset(JsonCalls *calls);
