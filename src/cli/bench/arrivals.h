/* One request of `nibble bench serve`, and when the chunks of its reply came. Any thread. */
#pragma once

#include "cli/client/client.h"

/* Times are those of clock_seconds. */
typedef struct {
    double sent_at;
    double *chunk_times; /* of the chunks with a choice; the caller frees it, after a failure too */
    size_t chunks, capacity;
    int64_t tokens; /* by the server's count */
} Arrivals;

/* Streams a completion at temperature 1 and top-p 0.95. Fails unless a chunk comes and the server reports
 * exactly `output` tokens. */
bool arrivals_record(const Client *client, const int32_t *prompt, int count, int output, Arrivals *arrivals,
                     Error *error);
