/* Looks a short way past a reader's place, to tell a slip in the markup from text that only quotes it.
 *
 * Each step is bounded, so looking again whenever more output comes keeps the time linear. A step that fails
 * leaves `at` anywhere. Once `waits` is set, the answers are void: ask again after more output. */
#pragma once

#include "chat/call_reader.h"

typedef struct {
    const Reader *reader;
    size_t at;
    bool waits;
} Lookahead;

static inline Lookahead lookahead_from(const Reader *reader) {
    return (Lookahead){reader, reader->at, false};
}

/* Each passes a little white space, and then what it names if that is there. */
bool lookahead_mark(Lookahead *ahead, const char *mark);
bool lookahead_word(Lookahead *ahead);
bool lookahead_awaited_key(Lookahead *ahead, const Arguments *arguments);
bool lookahead_declared_tool(Lookahead *ahead);
bool lookahead_end(Lookahead *ahead); /* of an output that the model itself ended */
