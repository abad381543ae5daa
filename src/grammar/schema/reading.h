/* The state of one schema's translation, and its first stage: each node is cut down to the keywords that are
 * enforced, in one spelling. The later stages trust what is left. */
#pragma once

#include "base/arena.h"
#include "chat/argument_types.h"
#include "grammar/automaton/characters.h"
#include "grammar/schema/schema.h"

typedef struct {
    Terms *terms;
    const json_t *root;
    const SchemaOptions *options;
    Arena arena;
    json_t *kept;    /* an array of the JSON that was made along the way */
    json_t *memo;    /* results, by a letter for their kind and by what they came from */
    json_t *unbuilt; /* pairs of a rule and the schemas that will define it */
    Term space;      /* between JSON's tokens */
} Reading;

/* Takes over a value, which then lives as long as the reading. */
json_t *reading_keep(Reading *reading, json_t *value);

/* `key` is a node, or an array of nodes if `listed`. They count by their addresses. */
typedef struct {
    /* In use: c for cleaned nodes, l for logged keywords, v for values, 0 or x plus a Spelling, A plus the
     * levels looked into, and the first letter of `not`, `oneOf` or `if`. */
    char kind;
    const json_t *key;
    bool listed;
} MemoKey;

json_t *memo_find(Reading *reading, MemoKey key);
json_t *memo_add(Reading *reading, MemoKey key, json_t *value); /* takes over the value, and returns it */

/* Fails a reply's schema, and logs once for a tool's. */
void reading_pass_over(Reading *reading, const char *keyword, const char *reason);

/* An object, whatever `schema` is. It differs from the standard's latest draft in these ways:
 *   type        a set of ArgumentType
 *   enum        also holds `const`. It is an object of the scalars by their text; the arrays and objects
 *               are under `shapes`, as schemas
 *   also        a `const` that stood beside an `enum`, as a schema
 *   $ref        the schema itself
 *   dependent   all three keywords for dependencies, as pairs of a name and a schema
 *   origin      beside a `not` from reading_negation: its `name`
 *   inexact     there if a keyword was passed over */
const json_t *reading_clean(Reading *reading, const json_t *schema);

/* The values of strings that the pattern, which has passed reading_clean, finds a match in. */
Term reading_pattern(Reading *reading, const char *pattern, Spelling spelling);

/* Always the same node for the same schema. `name` is the keyword that denies it, for messages. */
const json_t *reading_negation(Reading *reading, const char *name, const json_t *schema);

static inline const json_t *keyword(const json_t *node, const char *name) {
    return json_object_get(node, name);
}

static inline long double exact_value(const json_t *number) {
    return json_is_integer(number) ? (long double)json_integer_value(number) : json_real_value(number);
}

/* json_object_foreach, for a constant object. It declares its variables. */
#define FOR_EACH_MEMBER(object, name, value)                                                                 \
    for (const char *name = json_object_iter_key(json_object_iter((json_t *)(object))); name;                \
         name =                                                                                              \
             json_object_iter_key(json_object_iter_next((json_t *)(object), json_object_key_to_iter(name)))) \
        for (json_t *value = json_object_iter_value(json_object_key_to_iter(name)); value; value = NULL)
