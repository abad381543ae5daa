/* An ordered list of rules from module names to schemes. The first rule that matches wins. */
#pragma once

#include "checkpoint/recipe.h"

typedef enum {
    MATCH_NAME,
    MATCH_PART,  /* a substring */
    MATCH_GLOB,  /* with * wildcards */
    MATCH_REGEX, /* anchored at the start only; also tried on the names that vLLM gives to fused modules */
    MATCH_CLASS, /* "Linear" or "Embedding" */
} MatchKind;

typedef struct Rules Rules;

Rules *rules_open(void);
void rules_add(Rules *rules, Config source, MatchKind kind, const char *text, Scheme scheme);
const Scheme *rules_match(Rules *rules, const char *module, Role role); /* or NULL */
void rules_close(Rules *rules);
