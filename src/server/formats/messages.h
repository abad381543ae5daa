/* Anthropic's format: POST /v1/messages and /v1/messages/count_tokens. */
#pragma once

#include "server/format.h"

extern const Format messages_format;

/* As Format.read, Handler.answer and a RefusalWriter. */
bool messages_read(Request *request, const Fields *fields);
bool messages_count_tokens(const ServerOptions *server, const Fields *fields, Buffer *out);
void messages_write_refusal(const Refusal *refusal, Buffer *out);
