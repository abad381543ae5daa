/* POST /tokenize and /detokenize. Each runs on a worker, and appends its reply or sets the refusal. */
#pragma once

#include "server/fields.h"
#include "server/server.h"

bool tokenize_answer(const ServerOptions *server, const Fields *fields, Buffer *out);
bool detokenize_answer(const ServerOptions *server, const Fields *fields, Buffer *out);
