/* A Conversation's tools. Each is {"type": "function", "function": {"name", "description", "parameters"}},
 * with absent parts null. The function may also have "strict": true or "custom": true, which templates do not
 * get.
 *
 * A custom tool takes free text. Templates and parsers know only functions, so it is one with a single string
 * parameter, "input". */
#pragma once

#include "base/json.h"
#include "chat/turn.h"

/* Of a tool's `function`: whether its arguments must fit its schema. */
static inline bool tool_is_strict(const json_t *function) {
    return json_is_true(json_object_get(function, "strict"));
}

/* The `function` of the tool whose name is this, or with `as_prefix` starts so; or NULL. */
const json_t *tools_find(const json_t *tools, const char *name, size_t size, bool as_prefix);

/* A new list, as templates get it. */
json_t *tools_shown(json_t *tools);

bool tools_call_is_custom(const json_t *tools, const Block *call);

/* Writes the text of an ended call to a custom tool. */
void tools_write_custom_input(JsonWriter *json, const char *key, const Block *call);
