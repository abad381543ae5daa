/* The prompt of a body with `messages`, as /v1/chat/completions and /tokenize both take it. */
#pragma once

#include "chat/conversation.h"
#include "server/fields.h"
#include "server/server.h"

/* The markup of calls: the parser's, or else the template's. A forced call needs one on any server. */
const CallMarkup *chat_prompt_calls(const ServerOptions *server);

/* Reads the conversation and the template's options, and renders the prompt. The caller frees both results,
 * after a failure too. */
bool chat_prompt_read(const ServerOptions *server, const Fields *fields, Conversation *conversation,
                      Rendering *prompt);

/* Appends the tokens that a chat request with this body would get, however many they are. */
bool chat_prompt_encode(const ServerOptions *server, const Fields *fields, bool add_special_tokens,
                        TokenList *tokens);
