/* What an output may be, before it is compiled. A rule is JSON: the "format" of a structural tag, with a few
 * types of our own. Each function returns a new reference, and takes over the rules that it is given. Safe on
 * any thread. */
#pragma once

#include "base/json.h"
#include "chat/markup.h"

typedef json_t Rule;

enum {
    MAX_RULE_BYTES = 1 << 20, /* of what a client asks for, and of each tool */
    MAX_RULE_DEPTH = 128,     /* of its JSON */
    /* White space in a row inside JSON. Without a limit, a model that dislikes its choices can pad for ever.
     */
    JSON_SPACES = 20,
};

/* What may stand between JSON's tokens. */
typedef struct {
    int most;            /* characters of white space */
    const char *pattern; /* a regex for the white space, in place of that; or NULL */
} Spacing;

Rule *rule_text(const char *text);
Rule *rule_bytes(const char *text, size_t size);
Rule *rule_token(int32_t id);
Rule *rule_regex(const char *pattern);
Rule *rule_grammar(const char *source); /* EBNF if it has "::=", and otherwise Lark */
Rule *rule_json(const json_t *schema, Spacing spacing);
Rule *rule_of_client(Rule *format); /* in which our own types are refused */

/* The arguments of a call to `tool`, where keywords that cannot be enforced are passed over. */
Rule *rule_arguments(const json_t *schema, const CallMarkup *markup, const char *tool);

/* A rule that is compiled only when the output reaches it, and is kept on its own. If it is refused, that is
 * logged under the tool's name and `fallback`, which is borrowed, takes its place. Neither may allow the
 * empty text. */
Rule *rule_deferred(Rule *rule, const Rule *fallback, const char *tool);

/* Any text that holds neither mark; `other` may be NULL. */
Rule *rule_text_without(const char *mark, const char *other);
Rule *rule_not_starting(Rule *text, Rule *start); /* `text` is from rule_text_without */

/* `rules` is an array. */
Rule *rule_sequence(json_t *rules);
Rule *rule_any_of(json_t *rules);
Rule *rule_optional(Rule *rule);
Rule *rule_repeated(Rule *rule);                    /* any number of times, or none */
Rule *rule_list(Rule *rule, const char *separator); /* once or more */

/* A sequence of the arguments, leaving out those that are NULL. */
#define RULE_SEQUENCE(...)                                                                                   \
    rule_sequence_of((Rule *[]){__VA_ARGS__}, sizeof((Rule *[]){__VA_ARGS__}) / sizeof(Rule *))
Rule *rule_sequence_of(Rule *const *rules, size_t count);

/* Whether a rule, which is borrowed, is within the limits on size and depth. */
bool rule_check(const Rule *rule, Error *error);

/* The text for grammar_compile, which the caller frees. */
char *rule_write(Rule *rule);
