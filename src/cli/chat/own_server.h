/* The server that `nibble chat MODEL` starts for itself: a child with the same command line, on a Unix socket
 * in a private folder. So a chat takes the same path as any client. Main thread only. */
#pragma once

#include <sys/types.h>
#include <sys/un.h>

#include "cli/client.h"
#include "cli/flags/flags.h"

typedef struct {
    pid_t pid;
    char folder[sizeof((struct sockaddr_un *)0)->sun_path - sizeof "/socket"];
    char socket_path[sizeof((struct sockaddr_un *)0)->sun_path];
} OwnServer;

/* Starts it, opens `client`, and waits until it answers. `server` starts zeroed. Stop it after a failure too.
 */
bool own_server_start(OwnServer *server, Client *client, Error *error);
void own_server_stop(OwnServer *server);

/* For a signal handler that ends the process. The server notices that end by itself. */
void own_server_abandon(const OwnServer *server);

/* If this process is that server, or one of its ranks, turns the chat's flags into its own and is true. */
bool own_server_adapt(Flags *flags);
