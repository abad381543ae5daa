/* Tools and calls as plain text, for a template that has no place for them. */
#pragma once

#include "base/json.h"
#include "chat/markup.h"

/* Appends a call's `function` as the model would write it. */
void fallback_write_call(Buffer *out, const CallMarkup *markup, const json_t *function);

/* A new list of a Conversation's messages, whose system message ends by describing the tools. */
json_t *fallback_add_tools(json_t *messages, const json_t *tools, const CallMarkup *markup);
