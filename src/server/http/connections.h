/* The limits on connections that evhttp lacks: on their number, and on what they have sent of requests that
 * are not yet whole. One that passes a limit gets an error and is closed. Only the event thread calls these.
 */
#pragma once

#include <event2/http.h>
#include <openssl/ssl.h>

#include "server/refusal.h"

enum { MAX_BODY_BYTES = 32 << 20 };

typedef struct Connections Connections;
typedef struct Connection Connection;

/* Sees every connection that `evhttp` accepts. `tls` may be NULL. Close it after evhttp_free. */
Connections *connections_open(struct evhttp *evhttp, SSL_CTX *tls);
void connections_close(Connections *all);

/* Whether every reply so far has gone to the kernel. */
bool connections_are_flushed(const Connections *all);

/* For each request that evhttp hands over. Nothing more is read until its reply is out. */
Connection *connections_take_request(Connections *all, struct evhttp_request *request);

/* `on_close` runs just before the connection is freed. NULL removes it. */
void connection_watch(Connection *connection, void (*on_close)(void *context), void *context);

/* The 413 for a body past MAX_BODY_BYTES. */
Refusal large_body_refusal(void);
