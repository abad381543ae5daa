/* The arguments of a call in GLM's markup (CALLS_TAGGED). */
#pragma once

#include "grammar/rule.h"

/* `schema` is that of an object, and `gap` is the markup's. Members come in the schema's order. */
Rule *rule_tagged_arguments(const json_t *schema, const char *gap);
