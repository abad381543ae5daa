/* A cursor on a thread of its own, which computes the next masks from the moment it is told what to expect:
 * most masks take well under a millisecond, but an ambiguous grammar's can take any time. One thread at a
 * time calls a matcher. */
#pragma once

#include "grammar/grammar.h"

typedef struct Matcher Matcher;

/* Keeps the grammar alive, and begins the first mask. */
Matcher *matcher_open(const Grammar *grammar);
void matcher_close(Matcher *matcher); /* never waits; a mask that is under way is given up */

/* Whether the masks would hold up a step: they are the first ones, or recent ones were slow, and they are
 * not there yet. With `token_in_flight` they have not even been begun. */
bool matcher_is_behind(Matcher *matcher, bool token_in_flight);

/* Waits for the masks, but only as long as usual ones take. True if they are still not there. */
bool matcher_is_late(Matcher *matcher);

/* Waits for the masks and copies one: a bit for each token that may follow the first `depth` drafts. End
 * tokens are among them if the text is whole, and stay so. The mask is empty if the grammar refuses those
 * drafts, or has gone past its limits. */
void matcher_read_mask(Matcher *matcher, int depth, uint32_t *mask);

/* After matcher_read_mask: takes some of the drafts, in order, and then one more token. False if its mask
 * does not allow the token. */
bool matcher_accept(Matcher *matcher, int32_t token);

/* After those tokens: begins the masks for the next one, and for the one after each draft. */
void matcher_expect(Matcher *matcher, const int32_t *drafts, int count);
