/* What the readers of a rule's parts share. Each fails the store if its source is wrong. */
#pragma once

#include "base/json.h"
#include "grammar/automaton/terms.h"
#include "text/tokenizer.h"

typedef struct {
    Terms *terms;
    const Tokenizer *tokenizer;
    int vocab;
    json_t *deferred; /* an array that collects the rules of that type, by their terms' indexes */
} Source;

/* A rule of rule.h, which includes the formats of structural tags. */
Term rule_term(const Source *source, const json_t *rule);

Term ebnf_term(const Source *source, const char *text, size_t size);
Term lark_term(const Source *source, const char *text, size_t size);
