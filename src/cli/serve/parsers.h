/* The flags that name the parsers of reasoning and tool calls. */
#pragma once

#include "cli/flags/flags.h"
#include "server/server.h"

/* vLLM takes it in two places. NULL if it is in neither. */
const char *reasoning_parser_name(const Flags *flags);

/* Sets the server's parsers, and logs the flags that would fit `chat`, which may be NULL, if they are
 * missing. */
bool parsers_choose(ServerOptions *server, const Flags *flags, const ChatTemplate *chat, Error *error);
