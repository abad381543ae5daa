/* The `instructions` and `input` of the Responses format, as messages. Private to its reader. */
#pragma once

#include "server/formats/translation.h"

/* Adds the messages. What an item changes of the request is left to responses_read.c. */
void responses_read_input(Translation *to, const Fields *fields);

/* The name by which the model knows an item's tool: a new reference, or NULL if the item is refused. */
json_t *responses_tool_name(const json_t *space, const Fields *item);
