/* A place in a grammar. Each matcher computes its next masks on a thread of its own, from the moment it is
 * told what to expect: most masks take microseconds, but an ambiguous grammar's can take any time.
 * One thread at a time calls a matcher. */
#pragma once

#include "grammar/grammar.h"

typedef struct Matcher Matcher;

enum { MASK_PATIENCE_SECONDS = 2 };

/* Keeps the grammar alive. `slow` is what matcher_is_slow says until the first mask is there. */
Matcher *matcher_open(const Grammar *grammar, bool slow);
void matcher_close(Matcher *matcher); /* never waits; a mask that is under way is given up */

/* Waits for the masks and copies one: a bit for each token that may follow the first `depth` drafts. End
 * tokens are among them if the text is whole, and stay so. The mask is empty if the grammar refuses those
 * drafts. False if the masks are not there MASK_PATIENCE_SECONDS after they were begun. */
bool matcher_read_mask(Matcher *matcher, int depth, uint32_t *mask);

/* After matcher_read_mask: takes some of the drafts, in order, and then one more token. False if its mask
 * does not allow the token. */
bool matcher_accept(Matcher *matcher, int32_t token);

/* After those tokens: begins the masks for the next one, and for the one after each draft. */
void matcher_expect(Matcher *matcher, const int32_t *drafts, int count);

bool matcher_is_slow(Matcher *matcher);    /* whether a recent mask took milliseconds */
bool matcher_would_wait(Matcher *matcher); /* in matcher_read_mask */
