/* What --enable-log-requests and --enable-log-outputs add to the log, in vLLM's words. These are the only
 * lines with prompts or replies. Text is quoted as in JSON, and goes on over several lines if it is long.
 * Each function does nothing unless its flags are set. Any thread. */
#pragma once

#include "server/choice.h"

enum { LOG_ID_BYTES = 128 };

/* A reply's id as one word of the log. A client may have chosen any bytes for it. */
typedef struct {
    char text[LOG_ID_BYTES + 1];
} LogId;

LogId request_log_id(const char *id);

bool request_log_shows_prompts(const ServerOptions *server);

/* The body as it came, whether or not it was valid. */
void request_log_body(const ServerOptions *server, const char *id, const Buffer *body);

/* The settings and prompts of a request that was read. */
void request_log_input(const Request *request, const char *id);

/* What a stream is about to send of this choice. */
void request_log_delta(const Choice *choice, const char *id);

/* All that the choice has, once its request is over. */
void request_log_output(const Choice *choice, const char *id);
