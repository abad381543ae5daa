/* JSON schemas as terms (docs/tools.md). Each text that a term allows fits its schema. */
#pragma once

#include "base/json.h"
#include "chat/markup.h"
#include "grammar/automaton/terms.h"

typedef struct {
    Term space; /* between JSON's tokens */

    /* With CALLS_JSON the text is JSON. Otherwise it is the members of an object in that style's tags. */
    CallStyle style;
    const char *gap;

    /* NULL for a reply's schema, where a keyword that cannot be enforced fails the store. In that of the
     * tool with this name, it is logged and passed over. */
    const char *tool;
} SchemaOptions;

/* The result has rules in it. */
Term schema_term(Terms *terms, const json_t *schema, const SchemaOptions *options);
