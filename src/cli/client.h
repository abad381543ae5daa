/* A client of any OpenAI-compatible server, which notes when each part of a streamed completion comes.
 * Open from one thread; any number may then make requests. */
#pragma once

#include "base/http_client.h"

typedef struct {
    Http *http;
    char *url; /* ends in /v1 */
    char *model;
} Client;

/* Times are those of clock_seconds. */
typedef struct {
    double sent_at;
    double
        *chunk_times; /* of the chunks with a choice, of which there is at least one; the caller frees it */
    size_t chunks, capacity;
} Arrivals;

/* `model` may be NULL for the first that the server lists, and `key` too. Close it after a failure as well.
 */
bool client_open(Client *client, const char *base_url, const char *model, const char *key, Error *error);
void client_close(Client *client);

/* Samples at temperature 1 and top-p 0.95. Fails unless the server reports exactly `output` tokens. */
bool client_complete(const Client *client, const int32_t *prompt, int count, int output, Arrivals *arrivals,
                     Error *error);
