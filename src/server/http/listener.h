/* The server's own view of a Listener. */
#pragma once

#include "server/http/tls.h"

struct Listener {
    int fd; /* listening and non-blocking */
    char *url;
    bool is_local;
    char *socket_path; /* or NULL */
    SSL_CTX *tls;      /* or NULL */
};
