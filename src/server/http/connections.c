#include "server/http/connections.h"

#include <event2/bufferevent.h>
#include <event2/bufferevent_ssl.h>
#include <event2/event.h>
#include <sys/resource.h>

#include "base/log.h"
#include "base/memory.h"
#include "server/http/framing.h"

enum {
    MAX_CONNECTIONS = 16384,
    MAX_HEADER_BYTES = 64 << 10,
    /* A body between the two limits is read, so that it is refused in its route's own format. */
    MAX_REQUEST_BYTES = 2 * MAX_BODY_BYTES,
    MAX_ARRIVING_BYTES = 512 << 20, /* of all connections together */
    SMALL_REQUEST_BYTES = 64 << 10, /* passes even then */
    /* For a client that sends nothing, or reads nothing. It does not run while a client waits for us. */
    STALL_SECONDS = 300,
    /* Closing on a client that is still sending would reset the connection before it reads its error. */
    LINGER_SECONDS = 5,
};

struct Connection {
    Connections *all;
    struct bufferevent *stream;
    struct evhttp_connection *evhttp;
    size_t socket;
    Framing framing;
    size_t arrived_bytes;    /* of the request on its way */
    struct event *lingering; /* set once it is turned away */
    void (*on_close)(void *context);
    void *context;
};

struct Connections {
    SSL_CTX *tls;
    Connection **by_socket;
    size_t capacity, count, arriving_bytes;
};

Refusal large_body_refusal(void) {
    Refusal refusal = {0};
    refusal_set(&refusal, 413, NULL, "The body is larger than %d MiB; shorten or split the request.",
                MAX_BODY_BYTES >> 20);
    return refusal;
}

static void set_arrived(Connection *connection, size_t bytes) {
    connection->all->arriving_bytes += bytes - connection->arrived_bytes;
    connection->arrived_bytes = bytes;
}

static void discard_input(struct bufferevent *stream, void *argument) {
    (void)argument;
    evbuffer_drain(bufferevent_get_input(stream), SIZE_MAX);
}

static void on_end(struct bufferevent *stream, short what, void *evhttp) {
    (void)stream, (void)what;
    evhttp_connection_free(evhttp);
}

static void on_lingered(evutil_socket_t fd, short what, void *evhttp) {
    (void)fd, (void)what;
    evhttp_connection_free(evhttp);
}

/* evhttp can answer only a whole request, so this takes the stream out of its hands. */
static void turn_away(Connection *connection, const Refusal *refusal) {
    struct bufferevent *stream = connection->stream;
    Buffer body = {0};
    refusal_write(refusal, &body);
    log_warning("Turned a client away: %s", refusal->error.message);
    bufferevent_setcb(stream, discard_input, NULL, on_end, connection->evhttp);
    evbuffer_add_printf(bufferevent_get_output(stream),
                        "HTTP/1.1 %d Refused\r\nContent-Type: application/json\r\nContent-Length: %zu\r\n"
                        "Connection: close\r\n\r\n%s",
                        refusal->status, body.size, body.data);
    bufferevent_enable(stream, EV_READ | EV_WRITE);
    buffer_free(&body);
    set_arrived(connection, 0);
    connection->lingering = evtimer_new(bufferevent_get_base(stream), on_lingered, connection->evhttp);
    struct timeval delay = {.tv_sec = LINGER_SECONDS};
    CHECK(connection->lingering && evtimer_add(connection->lingering, &delay) == 0);
}

static void on_input(struct evbuffer *input, const struct evbuffer_cb_info *change, void *argument) {
    Connection *connection = argument;
    if (!change->n_added || connection->lingering) return;
    set_arrived(connection, connection->arrived_bytes + change->n_added);
    Refusal refusal = {0};
    if (!framing_follow(&connection->framing, input, change->n_added))
        refusal_set(&refusal, 400, NULL, "The line before a chunk of the body is longer than %d bytes.",
                    MAX_CHUNK_LINE_BYTES);
    else if (MAX(connection->arrived_bytes, connection->framing.announced_bytes) > MAX_REQUEST_BYTES)
        refusal = large_body_refusal();
    else if (connection->arrived_bytes > SMALL_REQUEST_BYTES &&
             connection->all->arriving_bytes > MAX_ARRIVING_BYTES)
        refusal_set(&refusal, 503, NULL, "The server is receiving over %d MiB of requests; try again later.",
                    MAX_ARRIVING_BYTES >> 20);
    if (refusal.status) turn_away(connection, &refusal);
}

static void on_closing(struct evhttp_connection *evhttp, void *argument) {
    (void)evhttp;
    Connection *connection = argument;
    if (connection->on_close) connection->on_close(connection->context);
    connection->all->by_socket[connection->socket] = NULL;
    connection->all->count--;
    set_arrived(connection, 0);
    evbuffer_remove_cb(bufferevent_get_input(connection->stream), on_input, connection);
    if (connection->lingering) event_free(connection->lingering);
    free(connection);
}

/* The spare descriptors let the clients past the limit hear why. */
static size_t most_connections(void) {
    struct rlimit files;
    CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
    return MIN(MAX_CONNECTIONS, files.rlim_cur / 4 * 3);
}

static void add_by_socket(Connections *all, Connection *connection) {
    size_t fd = connection->socket, known = all->capacity;
    all->by_socket = reserve((void *)all->by_socket, &all->capacity, fd + 1, sizeof(Connection *));
    while (known < all->capacity) all->by_socket[known++] = NULL;
    all->by_socket[fd] = connection;
    all->count++;
}

/* Runs once evhttp has set the stream up, and before any byte is read. libevent 2.1 shows a new connection
 * nowhere but as the argument of its stream's callbacks. */
static void adopt(struct bufferevent *stream, Connections *all) {
    void *evhttp;
    bufferevent_getcb(stream, NULL, NULL, NULL, &evhttp);
    if (!evhttp) return; /* evhttp has given it up */
    CHECK(evhttp_connection_get_bufferevent(evhttp) == stream);
    Connection *connection = xmalloc(sizeof *connection);
    *connection = (Connection){
        .all = all, .stream = stream, .evhttp = evhttp, .socket = (size_t)bufferevent_getfd(stream)};
    add_by_socket(all, connection);
    evhttp_connection_set_closecb(evhttp, on_closing, connection);
    CHECK(evbuffer_add_cb(bufferevent_get_input(stream), on_input, connection));
    if (all->count <= most_connections()) return;
    Refusal refusal = {0};
    refusal_set(&refusal, 503, NULL, "The server has reached its limit of %zu connections; try again later.",
                most_connections());
    turn_away(connection, &refusal);
}

typedef struct {
    struct bufferevent *stream;
    Connections *all;
} Newcomer;

static void on_accepted(evutil_socket_t fd, short what, void *argument) {
    (void)fd, (void)what;
    Newcomer *newcomer = argument;
    adopt(newcomer->stream, newcomer->all);
    bufferevent_decref(newcomer->stream);
    free(newcomer);
}

static struct bufferevent *new_stream(struct event_base *base, void *argument) {
    Connections *all = argument;
    struct bufferevent *stream =
        all->tls ? bufferevent_openssl_socket_new(base, -1, SSL_new(all->tls), BUFFEREVENT_SSL_ACCEPTING,
                                                  BEV_OPT_CLOSE_ON_FREE)
                 : bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
    CHECK(stream);
    bufferevent_incref(stream);
    Newcomer *newcomer = xmemdup(&(Newcomer){stream, all}, sizeof(Newcomer));
    CHECK(event_base_once(base, -1, EV_TIMEOUT, on_accepted, newcomer, NULL) == 0);
    return stream;
}

Connections *connections_open(struct evhttp *evhttp, SSL_CTX *tls) {
    /* Each client holds a descriptor, and the usual soft limit is only 1,024. */
    struct rlimit files;
    CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
    (void)setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});

    Connections *all = xcalloc(1, sizeof *all);
    all->tls = tls;
    evhttp_set_bevcb(evhttp, new_stream, all);
    evhttp_set_max_headers_size(evhttp, MAX_HEADER_BYTES);
    evhttp_set_timeout(evhttp, STALL_SECONDS);
    return all;
}

void connections_close(Connections *all) {
    CHECK(!all->count && !all->arriving_bytes);
    free((void *)all->by_socket);
    free(all);
}

bool connections_are_flushed(const Connections *all) {
    for (size_t fd = 0; fd < all->capacity; fd++)
        if (all->by_socket[fd] && evbuffer_get_length(bufferevent_get_output(all->by_socket[fd]->stream)))
            return false;
    return true;
}

Connection *connections_take_request(Connections *all, struct evhttp_request *request) {
    struct bufferevent *stream = evhttp_connection_get_bufferevent(evhttp_request_get_connection(request));
    Connection *connection = all->by_socket[bufferevent_getfd(stream)];
    /* Bytes that come early, such as a pipelined request, stay in the socket. */
    bufferevent_disable(stream, EV_READ);
    struct evbuffer *early = bufferevent_get_input(stream);
    set_arrived(connection, evbuffer_get_length(early));
    connection->framing = (Framing){0};
    (void)framing_follow(&connection->framing, early, evbuffer_get_length(early));
    return connection;
}

void connection_watch(Connection *connection, void (*on_close)(void *context), void *context) {
    connection->on_close = on_close;
    connection->context = context;
}
