/* The conversation of a request, in the spelling of Chat Completions. Other wire formats translate their body
 * into that spelling and come here too. */
#pragma once

#include "server/request.h"

/* Reads messages, tools, tool_choice, parallel_tool_calls, documents, the template's options and the fields
 * about thinking; sets up the parsing of the output; and adds the rendered prompt. Call it after the sampling
 * and length fields are read. */
bool chat_request_read(Request *request, const Fields *fields);
