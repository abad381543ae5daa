/* The prompt of a body with `messages`, as /v1/chat/completions and /tokenize both take it. */
#pragma once

#include "chat/conversation.h"
#include "server/fields.h"
#include "server/server.h"

/* Reads the conversation and the template's options, and appends the rendered prompt. */
bool chat_prompt_render(const ServerOptions *server, const Fields *fields, bool without_tools,
                        Buffer *prompt);

/* The same, keeping the conversation. The caller frees it, after a failure too. */
bool chat_prompt_read(const ServerOptions *server, const Fields *fields, bool without_tools,
                      Conversation *conversation, Buffer *prompt);
