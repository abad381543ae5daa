#include "server/http/http.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/words.h"
#include "server/http/listener.h"

enum { BACKLOG_BYTES = 256 << 10 };

struct HttpServer {
    HttpServerOptions options;
    struct evhttp *evhttp;
    Connections *connections;
    struct evbuffer *outgoing;
    /* evhttp does not read while a reply is due, so it misses a client leaving until it writes. This epoll
     * set reports hang-ups without reading. */
    int hangup_fd;
    struct event *hangups;
};

struct Exchange {
    HttpServer *http;
    struct evhttp_request *request;
    struct evhttp_connection *connection;
    Connection *watcher;
    char id[MAX_REQUEST_ID_BYTES + 1];
    bool id_is_given;
    int key;
    void (*on_leave)(void *context); /* set while watched */
    void *context;
    struct event *keep_alive; /* set while streaming */
    void (*on_silence)(void *context);
    RefusalWriter *write_refusal;
    Buffer note;
    bool unlogged;
};

static int socket_of(const Exchange *exchange) {
    return bufferevent_getfd(evhttp_connection_get_bufferevent(exchange->connection));
}

const char *exchange_method(const Exchange *exchange) {
    switch (evhttp_request_get_command(exchange->request)) {
    case EVHTTP_REQ_GET: return "GET";
    case EVHTTP_REQ_POST: return "POST";
    case EVHTTP_REQ_HEAD: return "HEAD";
    case EVHTTP_REQ_PUT: return "PUT";
    case EVHTTP_REQ_DELETE: return "DELETE";
    case EVHTTP_REQ_PATCH: return "PATCH";
    default: return "OPTIONS";
    }
}

const char *exchange_path(const Exchange *exchange) {
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(exchange->request));
    return path ? path : "";
}

const char *exchange_query(const Exchange *exchange) {
    const char *query = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(exchange->request));
    return query ? query : "";
}

const char *exchange_header(const Exchange *exchange, const char *name) {
    return evhttp_find_header(evhttp_request_get_input_headers(exchange->request), name);
}

int exchange_loopback_port(const Exchange *exchange) {
    SocketName local = socket_name(socket_of(exchange));
    return is_loopback_host(local.host) ? (int)strtol(local.port, NULL, 10) : 0;
}

void exchange_set_key(Exchange *exchange, int key) { exchange->key = key; }

int exchange_key(const Exchange *exchange) { return exchange->key; }

const char *exchange_id(const Exchange *exchange) { return exchange->id; }

bool exchange_id_is_given(const Exchange *exchange) { return exchange->id_is_given; }

bool exchange_take_body(Exchange *exchange, Buffer *body) {
    struct evbuffer *input = evhttp_request_get_input_buffer(exchange->request);
    size_t size = evbuffer_get_length(input);
    if (size > MAX_BODY_BYTES) return false;
    *body = (Buffer){.data = xmalloc(size + 1), .size = size, .capacity = size + 1};
    evbuffer_remove(input, body->data, size);
    body->data[size] = 0;
    return true;
}

Buffer *exchange_log_note(Exchange *exchange) { return &exchange->note; }

void exchange_omit_from_log(Exchange *exchange) { exchange->unlogged = true; }

static void add_to_note(Exchange *exchange, const char *text, size_t size) {
    if (exchange->note.size) buffer_puts(&exchange->note, "; ");
    buffer_append(&exchange->note, text, size);
}

static void note_refusal(Exchange *exchange, const Refusal *refusal) {
    const char *message = refusal->error.message;
    add_to_note(exchange, message,
                log_shows(LOG_LEVEL_DEBUG) ? strlen(message) : refusal_public_size(refusal));
}

/* A status of 0 is for an exchange that was not answered to its end. */
static void log_access(const Exchange *exchange, int status) {
    const HttpServerOptions *options = &exchange->http->options;
    if (!options->access_log || exchange->unlogged ||
        is_listed(options->unlogged_paths, ", ", exchange_path(exchange)))
        return;
    char *address, outcome[16] = "cancelled";
    ev_uint16_t port;
    evhttp_connection_get_peer(exchange->connection, &address, &port);
    if (status) snprintf(outcome, sizeof outcome, "%d", status);
    log_info("%s:%d %s %.200s %s%s%s", address, port, exchange_method(exchange), exchange_path(exchange),
             outcome, exchange->note.size ? ": " : "", buffer_text(&exchange->note));
}

/* Returns the request, which is then the caller's to finish. */
static struct evhttp_request *release(Exchange *exchange) {
    struct evhttp_request *request = exchange->request;
    if (exchange->on_leave) {
        connection_watch(exchange->watcher, NULL, NULL);
        epoll_ctl(exchange->http->hangup_fd, EPOLL_CTL_DEL, socket_of(exchange), NULL);
    }
    if (exchange->keep_alive) event_free(exchange->keep_alive);
    buffer_free(&exchange->note);
    free(exchange);
    return request;
}

static void on_close(void *argument) {
    Exchange *exchange = argument;
    static const char reason[] = "the client left";
    exchange->on_leave(exchange->context);
    add_to_note(exchange, reason, strlen(reason));
    log_access(exchange, 0);
    /* After a failed write, evhttp detaches an unanswered request instead of freeing it. */
    struct evhttp_request *request = release(exchange);
    if (!evhttp_request_get_connection(request)) evhttp_request_free(request);
}

static void on_hangups(evutil_socket_t fd, short what, void *argument) {
    (void)what, (void)argument;
    struct epoll_event event;
    while (epoll_wait(fd, &event, 1, 0) == 1) {
        Exchange *exchange = event.data.ptr;
        evhttp_connection_free(exchange->connection);
    }
}

void exchange_watch(Exchange *exchange, void (*on_leave)(void *context), void *context) {
    exchange->on_leave = on_leave;
    exchange->context = context;
    connection_watch(exchange->watcher, on_close, exchange);
    struct epoll_event event = {.events = EPOLLRDHUP, .data.ptr = exchange};
    if (epoll_ctl(exchange->http->hangup_fd, EPOLL_CTL_ADD, socket_of(exchange), &event) != 0)
        log_warning("Cannot watch a client for leaving: %s", strerror(errno));
}

void exchange_add_header(Exchange *exchange, const char *name, const char *value) {
    evhttp_add_header(evhttp_request_get_output_headers(exchange->request), name, value);
}

static void free_sent(const void *data, size_t size, void *argument) {
    (void)size, (void)argument;
    free((void *)data);
}

void exchange_reply(Exchange *exchange, int status, Buffer *body) {
    log_access(exchange, status);
    if (!evhttp_find_header(evhttp_request_get_output_headers(exchange->request), "Content-Type"))
        exchange_add_header(exchange, "Content-Type", body->size ? "application/json" : "text/plain");
    /* evhttp would send a body even after HEAD. */
    if (body->size && evhttp_request_get_command(exchange->request) != EVHTTP_REQ_HEAD) {
        size_t size = body->size;
        CHECK(evbuffer_add_reference(evhttp_request_get_output_buffer(exchange->request), buffer_take(body),
                                     size, free_sent, NULL) == 0);
    }
    buffer_free(body);
    evhttp_send_reply(release(exchange), status, NULL, NULL);
}

void exchange_choose_refusal_writer(Exchange *exchange, RefusalWriter *write) {
    exchange->write_refusal = write;
}

void exchange_refuse(Exchange *exchange, const Refusal *refusal) {
    Buffer out = {0};
    exchange->write_refusal(refusal, &out);
    note_refusal(exchange, refusal);
    exchange_reply(exchange, refusal->status, &out);
}

static void postpone_keep_alive(Exchange *exchange) {
    struct timeval delay = {.tv_sec = exchange->http->options.keep_alive_seconds};
    if (delay.tv_sec) evtimer_add(exchange->keep_alive, &delay);
}

void exchange_send(Exchange *exchange, const char *events, size_t size) {
    if (!size) return; /* the keep-alive comment stays due */
    CHECK(evbuffer_add(exchange->http->outgoing, events, size) == 0);
    evhttp_send_reply_chunk(exchange->request, exchange->http->outgoing);
    postpone_keep_alive(exchange);
}

bool exchange_is_backed_up(const Exchange *exchange) {
    struct bufferevent *stream = evhttp_connection_get_bufferevent(exchange->connection);
    return evbuffer_get_length(bufferevent_get_output(stream)) > BACKLOG_BYTES;
}

/* Every send restarts evhttp's time-out, which a client that has stopped reading must reach. */
static void on_keep_alive(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    Exchange *exchange = argument;
    if (exchange_is_backed_up(exchange))
        postpone_keep_alive(exchange);
    else
        exchange->on_silence(exchange->context);
}

void exchange_start_stream(Exchange *exchange, void (*on_silence)(void *context)) {
    exchange->on_silence = on_silence;
    exchange_add_header(exchange, "Content-Type", "text/event-stream; charset=utf-8");
    exchange_add_header(exchange, "Cache-Control", "no-cache");
    /* An HTTP/1.0 stream can end only by closing. Asked to keep it alive, evhttp declares a length of 0. */
    struct evkeyvalq *headers = evhttp_request_get_input_headers(exchange->request);
    const char *connection = evhttp_find_header(headers, "Connection");
    if (connection && strcasecmp(connection, "keep-alive") == 0) evhttp_remove_header(headers, "Connection");
    evhttp_send_reply_start(exchange->request, 200, NULL);
    exchange->keep_alive = evtimer_new(exchange->http->options.base, on_keep_alive, exchange);
    CHECK(exchange->keep_alive);
    postpone_keep_alive(exchange);
}

void exchange_end_stream(Exchange *exchange, const Refusal *failure) {
    if (failure) note_refusal(exchange, failure);
    log_access(exchange, failure ? failure->status : 200);
    evhttp_send_reply_end(release(exchange));
}

static bool is_usable_id(const char *id) {
    size_t size = 0;
    while (id[size] >= ' ' && id[size] <= '~') size++;
    return size && size <= MAX_REQUEST_ID_BYTES && !id[size];
}

static void choose_id(Exchange *exchange) {
    const char *given = exchange_header(exchange, "X-Request-Id");
    exchange->id_is_given = given && is_usable_id(given);
    if (exchange->id_is_given) {
        snprintf(exchange->id, sizeof exchange->id, "%s", given);
        return;
    }
    unsigned long long random[2];
    evutil_secure_rng_get_bytes(random, sizeof random);
    snprintf(exchange->id, sizeof exchange->id, "%016llx%016llx", random[0], random[1]);
}

static void on_request(struct evhttp_request *request, void *argument) {
    HttpServer *http = argument;
    Exchange *exchange = xmalloc(sizeof *exchange);
    *exchange = (Exchange){.http = http,
                           .request = request,
                           .connection = evhttp_request_get_connection(request),
                           .watcher = connections_take_request(http->connections, request),
                           .write_refusal = refusal_write};
    choose_id(exchange);
    if (http->options.request_id_headers) exchange_add_header(exchange, "X-Request-Id", exchange->id);
    http->options.on_request(http->options.context, exchange);
}

static void resume_accepting(evutil_socket_t fd, short what, void *listener) {
    (void)fd, (void)what;
    evconnlistener_enable(listener);
}

/* Out of descriptors, the listening socket stays readable, and retrying at once would spin. */
static void pause_accepting(struct evconnlistener *listener, void *argument) {
    (void)argument;
    log_warning("Cannot accept a connection: %s; trying again in a second", strerror(errno));
    struct timeval delay = {.tv_sec = 1};
    evconnlistener_disable(listener);
    event_base_once(evconnlistener_get_base(listener), -1, EV_TIMEOUT, resume_accepting, listener, &delay);
}

HttpServer *http_server_open(const HttpServerOptions *options, Error *error) {
    int hangup_fd = epoll_create1(EPOLL_CLOEXEC);
    if (hangup_fd < 0) {
        error_format(error, "cannot open an epoll descriptor: %s", strerror(errno));
        return NULL;
    }
    HttpServer *http = xmalloc(sizeof *http);
    *http =
        (HttpServer){.options = *options,
                     .evhttp = evhttp_new(options->base),
                     .outgoing = evbuffer_new(),
                     .hangup_fd = hangup_fd,
                     .hangups = event_new(options->base, hangup_fd, EV_READ | EV_PERSIST, on_hangups, NULL)};
    CHECK(http->evhttp && http->outgoing && http->hangups && event_add(http->hangups, NULL) == 0);

    evhttp_set_gencb(http->evhttp, on_request, http);
    http->connections = connections_open(http->evhttp, options->tls);
    evhttp_set_allowed_methods(http->evhttp, EVHTTP_REQ_GET | EVHTTP_REQ_POST | EVHTTP_REQ_HEAD |
                                                 EVHTTP_REQ_PUT | EVHTTP_REQ_DELETE | EVHTTP_REQ_PATCH |
                                                 EVHTTP_REQ_OPTIONS);

    struct evconnlistener *listener =
        evconnlistener_new(options->base, NULL, NULL, LEV_OPT_CLOSE_ON_EXEC, 0, options->listening_fd);
    CHECK(listener && evhttp_bind_listener(http->evhttp, listener));
    evconnlistener_set_error_cb(listener, pause_accepting);
    return http;
}

bool http_server_is_flushed(const HttpServer *http) { return connections_are_flushed(http->connections); }

void http_server_close(HttpServer *http) {
    if (!http) return;
    evhttp_free(http->evhttp);
    connections_close(http->connections);
    evbuffer_free(http->outgoing);
    event_free(http->hangups);
    close(http->hangup_fd);
    free(http);
}
