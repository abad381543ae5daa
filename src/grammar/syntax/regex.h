/* Regular expressions in JavaScript's syntax, which JSON schemas use, and Python's spellings of the same
 * things. Lookbehind and backreferences have no finite automaton that reads forwards, and are refused. */
#pragma once

#include "grammar/automaton/characters.h"

typedef struct {
    Spelling spelling;
    bool search; /* a match anywhere in the text, unless it is anchored; otherwise the whole text */
    bool dot_all, ignore_case;
} RegexOptions;

/* False for a pattern that is wrong or refused, which does not count as a failure of the store. */
bool regex_compile(Terms *terms, const char *pattern, size_t size, RegexOptions options, Term *term,
                   Error *error);

/* A whole match of a pattern that is known to be right. */
Term regex_term(Terms *terms, const char *pattern, Spelling spelling);
