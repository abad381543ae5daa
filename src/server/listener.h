/* The server's own view of a Listener. */
#pragma once

#include "server/server.h"

struct Listener {
    int fd; /* listening and non-blocking */
    char *url;
};
