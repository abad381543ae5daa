/* Terms that both grammars and structural tags can ask for. */
#pragma once

#include "grammar/syntax/source.h"

/* One token, by its id or its text. */
Term token_term(const Source *source, const json_t *token);
Term any_token_except(const Source *source, Term tokens);

/* A token, or else a string that is not empty; and any of an array of them. */
Term mark_term(const Source *source, const json_t *mark, bool by_token);
Term any_mark(const Source *source, const json_t *marks, bool by_token);

/* A whole match, which fails the store if the pattern is wrong. `flags` has letters out of "isu". */
Term pattern_term(const Source *source, const char *pattern, size_t size, const char *flags);

/* Any run of neighbours among an array of strings. */
Term substring_term(const Source *source, const json_t *chunks);

/* Free output, in which each of the `triggers` has to go on as in `bodies`, which start with them. */
typedef struct {
    bool by_token; /* triggers and exclusions are tokens, and otherwise texts */
    Term triggers, bodies, excluded;
    bool at_least_one; /* it starts with a body */
    bool once;         /* it ends with the first body */
} Dispatch;

Term dispatch_term(const Source *source, Dispatch dispatch);
