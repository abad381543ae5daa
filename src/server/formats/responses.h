/* OpenAI's Responses format: POST /v1/responses. Nothing is stored, so each request brings its whole history.
 *
 * Templates and parsers know only functions with plain names. A tool in a namespace gets the name
 * "namespace__name".
 * Request.remembered holds "echo", the fields that a reply repeats, and "tools", which maps each name that
 * the model sees to {"name", "namespace", "custom"}. */
#pragma once

#include "server/format.h"

extern const Format responses_format;

/* As Format.read and a RefusalWriter. */
bool responses_read(Request *request, const Fields *fields);
void responses_write_refusal(const Refusal *refusal, Buffer *out);
