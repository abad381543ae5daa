/* Cuts a stream of text at its first stop string, holding back whatever may still turn into one.
 * The first is the one that ends earliest, and of those the longest, so the result does not depend on how
 * the stream is cut into pieces. Each byte costs constant time on average, however many strings there are.
 * One matcher per stream, one thread at a time. */
#pragma once

#include <stddef.h>

#include "base/buffer.h"

typedef struct StopMatcher StopMatcher;

enum { NO_STOP = -1 };

typedef struct {
    const char *const *strings; /* UTF-8; not kept. An empty one never matches. */
    const size_t *sizes;        /* in bytes, since a string may hold NULs */
    size_t count;               /* may be 0 */
    bool include_stop;          /* the stop string is part of the output, so nothing is ever held back */
} StopMatcherOptions;

/* Takes about 30 bytes of memory for each byte of the strings: the caller bounds their total size. */
StopMatcher *stop_matcher_open(const StopMatcherOptions *options);
void stop_matcher_close(StopMatcher *matcher);

/* Feeds whole characters and appends to `output` what is now safe to show, whole characters too.
 * Returns the index of the string that matched, after which the stream is over, or NO_STOP. */
int stop_matcher_push(StopMatcher *matcher, const char *text, size_t size, Buffer *output);

/* The same, for text in which no stop string may end, as before min_tokens is reached. One may start in it.
 */
void stop_matcher_pass(StopMatcher *matcher, const char *text, size_t size, Buffer *output);

/* Ends a stream that met no stop string: appends what was held back. */
void stop_matcher_finish(StopMatcher *matcher, Buffer *output);
