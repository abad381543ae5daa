/* A pre-tokenizer's regular expression. The files write them for Oniguruma; they run here on PCRE2. */
#pragma once

#include <stddef.h>

#include "base/error.h"

typedef struct Pattern Pattern;               /* never changes, so threads share it */
typedef struct PatternScratch PatternScratch; /* one thread's, for any patterns */

/* Refuses syntax to which the two engines give different meanings, and patterns that can match an empty text.
 */
Pattern *pattern_open(const char *source, Error *error);
void pattern_close(Pattern *pattern);

PatternScratch *pattern_scratch_open(size_t text_size);
void pattern_scratch_close(PatternScratch *scratch);

/* Sets [*start, *end) to the first match at or after `from` in valid UTF-8; both are `size` if there is none.
 * Fails only if the pattern backtracks out of all proportion to the text. */
bool pattern_find(const Pattern *pattern, const char *text, size_t size, size_t from, PatternScratch *scratch,
                  size_t *start, size_t *end, Error *error);
