/* HTTP over libevent's evhttp: requests in, and replies or event streams out. It knows no routes.
 * Everything here belongs to the event thread. */
#pragma once

#include <event2/event.h>
#include <openssl/ssl.h>

#include "server/http/connections.h"

enum { MAX_REQUEST_ID_BYTES = 256 };

typedef struct HttpServer HttpServer;

/* A request that waits for its reply. It is freed by exchange_reply, by exchange_end_stream, or after its
 * client has left. */
typedef struct Exchange Exchange;

typedef struct {
    struct event_base *base;
    int listening_fd; /* stays the caller's */
    SSL_CTX *tls;     /* or NULL; stays the caller's */
    void (*on_request)(void *context, Exchange *exchange);
    void *context;
    bool request_id_headers, access_log;
    const char *unlogged_paths; /* NULL, or those that the access log leaves out, joined by commas */
    int keep_alive_seconds;     /* of silence in a stream, before it gets a sign of life; 0 for never */
} HttpServerOptions;

HttpServer *http_server_open(const HttpServerOptions *options, Error *error);
bool http_server_is_flushed(const HttpServer *http); /* whether closing it would cut no reply short */
void http_server_close(HttpServer *http);            /* drops every connection */

const char *exchange_method(const Exchange *exchange);
const char *exchange_path(const Exchange *exchange);                     /* without the query */
const char *exchange_query(const Exchange *exchange);                    /* as it was sent; or "" */
const char *exchange_header(const Exchange *exchange, const char *name); /* or NULL */

/* The port at which the request arrived if that was on a loopback address, else 0. */
int exchange_loopback_port(const Exchange *exchange);

/* Which of the server's keys the request came with, counting from 1; 0 until it is set. */
void exchange_set_key(Exchange *exchange, int key);
int exchange_key(const Exchange *exchange);

/* The client's X-Request-Id if that is short and printable, else random hexadecimal digits. */
const char *exchange_id(const Exchange *exchange);
bool exchange_id_is_given(const Exchange *exchange);

/* Moves the body to `body`, unless it is longer than MAX_BODY_BYTES. */
bool exchange_take_body(Exchange *exchange, Buffer *body);

/* For a reply that comes later. `on_leave` runs if the client goes first, and never from within a call to
 * this module but http_server_close. It may add to the log's note, and then the exchange is gone. */
void exchange_watch(Exchange *exchange, void (*on_leave)(void *context), void *context);

/* An exchange gets one line in the log, when it ends. The line has this note, and any refusal's reason. */
Buffer *exchange_log_note(Exchange *exchange);
void exchange_omit_from_log(Exchange *exchange);

void exchange_add_header(Exchange *exchange, const char *name, const char *value);

/* Takes the bytes of `body`, leaving it empty. They are JSON unless a Content-Type was added. */
void exchange_reply(Exchange *exchange, int status, Buffer *body);

/* Replies with an error, spelled by refusal_write unless another writer was chosen. */
void exchange_choose_refusal_writer(Exchange *exchange, RefusalWriter *write);
void exchange_refuse(Exchange *exchange, const Refusal *refusal);

/* A 200 of server-sent events. Sending never blocks: what a slow client has not read waits in memory.
 * `on_silence` gets the watcher's context whenever nothing was sent for a while, and must send something. */
void exchange_start_stream(Exchange *exchange, void (*on_silence)(void *context));
void exchange_send(Exchange *exchange, const char *events, size_t size);
void exchange_end_stream(Exchange *exchange, const Refusal *failure); /* NULL, or for the log */

/* Whether the client has fallen behind in reading its stream. */
bool exchange_is_backed_up(const Exchange *exchange);
