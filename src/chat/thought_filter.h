/* Tells where a model's thinking ends, ahead of the parser that reads the reply, so that stop strings can be
 * sought in the answer alone. The result does not depend on how the output is cut. One thread at a time. */
#pragma once

#include "chat/parser.h"

typedef struct ThoughtFilter ThoughtFilter;

/* `options` are borrowed, and have a markup for thinking. */
ThoughtFilter *thought_filter_open(const ParserOptions *options);
void thought_filter_close(ThoughtFilter *filter);

/* Takes the bytes out of `piece`, and moves those that are known to precede the answer to `thought`:
 * thinking, its marks and the line breaks after it. Once the answer has begun it returns true, with all of
 * the answer so far in `piece`, and its work is done. With the last piece it always does. */
bool thought_filter_push(ThoughtFilter *filter, Buffer *piece, bool is_last, Buffer *thought);
