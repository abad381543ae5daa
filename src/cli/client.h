/* A client of any OpenAI-compatible server.
 * Open from one thread; any number may then make requests. */
#pragma once

#include <jansson.h>

#include "base/http_client.h"

typedef struct {
    Http *http;
    char *url; /* ends in /v1 */
    char *model;
} Client;

/* `model` and `key` may be NULL. Close it after a failure as well. */
bool client_open(Client *client, const char *base_url, const char *model, const char *key, Error *error);
void client_close(Client *client);

/* If it was opened without a model, takes the first that the server lists. */
bool client_find_model(Client *client, Error *error);

/* Sees each chunk of a streamed reply, with the time that it came. False, with a message, ends the reply. */
typedef bool ChunkSink(void *context, const json_t *chunk, double now, Error *error);

/* Posts `body`, which asks for a stream, to a route such as "completions". */
bool client_stream(const Client *client, const char *route, const char *body, ChunkSink *sink, void *context,
                   Error *error);
