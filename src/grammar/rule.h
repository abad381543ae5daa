/* What an output may be, before it is compiled. A rule is a "format" of xgrammar's structural tags, as JSON.
 * Each function returns a new reference, and takes over the rules that it is given. Safe on any thread. */
#pragma once

#include "base/json.h"

typedef json_t Rule;

enum {
    MAX_RULE_BYTES = 1 << 20,
    MAX_RULE_DEPTH = 128, /* of the JSON; compiling takes time cubic in it */
    /* White space in a row inside JSON. Without a limit, a model that dislikes its choices can pad for ever.
     */
    JSON_SPACES = 20,
};

Rule *rule_text(const char *text);
Rule *rule_bytes(const char *text, size_t size);
Rule *rule_token(int32_t id);
Rule *rule_regex(const char *pattern);
Rule *rule_grammar(const char *source); /* EBNF if it has "::=", and otherwise Lark */
Rule *rule_json(const json_t *schema, int spaces);

/* Any text that holds neither mark; `other` may be NULL. */
Rule *rule_text_without(const char *mark, const char *other);

/* `rules` is an array. */
Rule *rule_sequence(json_t *rules);
Rule *rule_any_of(json_t *rules);
Rule *rule_optional(Rule *rule);
Rule *rule_repeated(Rule *rule); /* any number of times, or none */

/* A sequence of the arguments, leaving out those that are NULL. */
#define RULE_SEQUENCE(...)                                                                                   \
    rule_sequence_of((Rule *[]){__VA_ARGS__}, sizeof((Rule *[]){__VA_ARGS__}) / sizeof(Rule *))
Rule *rule_sequence_of(Rule *const *rules, size_t count);

/* The text for grammar_compile, which the caller frees. NULL if it is too long or too deep. */
char *rule_write(Rule *rule, Error *error);
