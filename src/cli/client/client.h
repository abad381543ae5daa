/* A client of any OpenAI-compatible server.
 * Open from one thread; any number may then make requests. */
#pragma once

#include <jansson.h>

#include "base/buffer.h"
#include "base/http_client.h"
#include "cli/flags/flags.h"

typedef struct {
    Http *http;
    char *url; /* without /v1 */
    char *model;
    const char *key_flag; /* for messages */
    bool is_own_server;
} Client;

/* `model` and `key` may be NULL. Close it after a failure as well. */
bool client_open(Client *client, const char *base_url, const char *model, const char *key, Error *error);
void client_close(Client *client);

/* If it was opened without a model, takes the first that the server lists. */
bool client_find_model(Client *client, Error *error);

/* Both of the above, by a benchmark's --base-url, --model and --api-key. */
bool client_open_by_flags(Client *client, const Flags *flags, Error *error);

/* What the server lists for the model, or 0 if it does not. */
int64_t client_max_model_len(const Client *client);

/* Appends the server's page /metrics. */
bool client_get_metrics(const Client *client, Buffer *page, Error *error);

/* Posts `body` to a route such as "/v1/completions", and puts the whole reply in the empty `reply`. */
bool client_post(const Client *client, const char *route, const char *body, Buffer *reply, Error *error);

/* Sees each chunk of a streamed reply, with the time that it came. False, with a message, ends the reply. */
typedef bool ChunkSink(void *context, const json_t *chunk, double now, Error *error);

/* Posts `body`, which asks for a stream, to such a route. */
bool client_stream(const Client *client, const char *route, const char *body, ChunkSink *sink, void *context,
                   Error *error);
