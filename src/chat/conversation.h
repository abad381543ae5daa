/* The one form of a conversation, whichever wire format brought it. It is JSON because templates read it as
 * JSON, but it is checked, and each thing has one spelling. One thread at a time.
 *
 * A message has `role` and `content`, a list of {"type": "text", "text"}, perhaps empty. It may have `name`,
 * `tool_call_id`, reasoning (under each name that templates read), Cohere's `tool_plan`, and
 * `tool_calls`, a list of {"id", "type", "function": {"name", "arguments"}} with the arguments parsed.
 * A tool is {"type", "function": {"name", "description", "parameters"}}, absent parts null. A strict
 * tool's function also has "strict": true, which templates do not get. */
#pragma once

#include "base/json.h"

typedef struct {
    json_t *messages;          /* at least one */
    json_t *tools, *documents; /* NULL when there are none */
} Conversation;

/* Reads the fields of a Chat Completions request; NULL and JSON null both mean absent. The result holds its
 * own references and changes no argument. On failure nothing is left to free, and the message starts with the
 * field's path and a colon, such as "messages[2].content: ". */
bool conversation_read(Conversation *conversation, json_t *messages, json_t *tools, json_t *documents,
                       Error *error);
void conversation_free(Conversation *conversation);

/* Of a tool's `function`: whether its arguments must fit its schema. */
static inline bool tool_is_strict(const json_t *function) {
    return json_is_true(json_object_get(function, "strict"));
}

/* Appends the text of the last message. */
void conversation_last_text(const Conversation *conversation, Buffer *out);
