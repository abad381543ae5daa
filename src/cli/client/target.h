/* The server that a MODEL_OR_URL argument means. Main thread only. */
#pragma once

#include "cli/client/client.h"

typedef enum {
    TARGET_MAIN,      /* the model argument */
    TARGET_REFERENCE, /* --reference */
} Target;

/* Whether it names a server that is already running, as a URL or as host:port. */
bool target_is_running(const Flags *flags, Target target);

/* Opens `client` on that server, or on one of our own that it starts for the model. There is one of those at
 * a time. Close it after a failure too. */
bool target_open(Client *client, const Flags *flags, Target target, Error *error);
void target_close(Client *client);

/* Names the given flags of `serve`, for a command whose servers are all running already. */
void target_warn_of_server_flags(const Flags *flags);
