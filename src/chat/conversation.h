/* The one form of a conversation, whichever wire format brought it. It is JSON because templates read it as
 * JSON, but it is checked, and each thing has one spelling. One thread at a time.
 *
 * A message has `role` and `content`, a list of {"type": "text", "text"}, perhaps empty. It may have `name`,
 * `tool_call_id`, reasoning (under each name that templates read), Cohere's `tool_plan`, and
 * `tool_calls`, a list of {"id", "type", "function": {"name", "arguments"}} with the arguments parsed.
 * Results stand in the order of their calls. tools.h has the form of a tool. */
#pragma once

#include "chat/tools.h"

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

static inline bool message_has_role(const json_t *message, const char *role) {
    return json_is_word(json_object_get(message, "role"), role);
}

/* The standard role that a client means by this one, which may differ in case or be the older "function"; or
 * NULL. */
const char *conversation_standard_role(const json_t *role);

/* A new string that tells the model of a part that it cannot read, such as an image. */
json_t *conversation_placeholder(const char *type);

/* Appends the text of the last message. */
void conversation_last_text(const Conversation *conversation, Buffer *out);
