/* A place in a grammar. Each matcher computes its next mask on a thread of its own, from the moment it takes
 * a token: most masks take microseconds, but an ambiguous grammar's can take any time, and xgrammar cannot be
 * interrupted. One thread at a time calls a matcher. */
#pragma once

#include "grammar/grammar.h"

typedef struct Matcher Matcher;

enum { MASK_PATIENCE_SECONDS = 2 };

Matcher *matcher_open(const Grammar *grammar); /* keeps the grammar alive */
void matcher_close(Matcher *matcher);          /* never waits */

/* Waits for the mask, a bit for each token that may come next, and copies it. End tokens are among them if
 * the text is whole, and stay so. False if the mask is not there MASK_PATIENCE_SECONDS after it was begun. */
bool matcher_read_mask(Matcher *matcher, uint32_t *mask);

/* After matcher_read_mask. False if the mask does not allow the token. */
bool matcher_accept(Matcher *matcher, int32_t token);

bool matcher_is_slow(Matcher *matcher);    /* whether a recent mask took milliseconds */
bool matcher_would_wait(Matcher *matcher); /* in matcher_read_mask */
