/* A bound socket, with its TLS settings. Clients that connect before server_run wait in its queue. */
#pragma once

#include <netdb.h>

#include "server/http/tls.h"

typedef struct {
    const char *host;        /* a name or an address, IPv4 or IPv6 */
    int port;                /* 0 takes any free one */
    const char *socket_path; /* of a Unix socket to use instead; or NULL */
    TlsOptions tls;
} ListenerOptions;

/* Read-only. */
typedef struct {
    int fd;            /* listening and non-blocking */
    char *url;         /* "http://127.0.0.1:8000", with the real port */
    bool is_local;     /* only this machine can connect */
    char *socket_path; /* or NULL */
    SSL_CTX *tls;      /* or NULL */
} Listener;

/* Call it before loading weights, so that a busy port is reported at once. */
Listener *listener_open(const ListenerOptions *options, Error *error);
void listener_close(Listener *listener); /* also removes a Unix socket's file */

/* A socket's own address, in digits. Both parts are empty for a Unix socket. */
typedef struct {
    char host[NI_MAXHOST], port[NI_MAXSERV];
} SocketName;

SocketName socket_name(int fd);

/* Whether a name or an address, IPv6 perhaps in brackets, can only mean this machine. */
bool is_loopback_host(const char *host);
