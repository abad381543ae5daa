/* The event loop: starting, running and stopping. */
#include "server/server.h"

#include <signal.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "server/listener.h"
#include "server/pulse.h"
#include "server/routes.h"

typedef struct {
    struct event_base *base;
    Calls calls;
    Pulse pulse;
    Refusal stopping; /* set by a signal or the alarm; what requests get from then on */
} Server;

static void on_request(void *context, Exchange *exchange) {
    Server *server = context;
    routes_dispatch(&server->calls, exchange, &server->stopping);
}

static void on_engine(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    Server *server = context;
    calls_take_events(&server->calls);
}

static void on_pulse(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    Server *server = context;
    pulse_log(&server->pulse, server->calls.server, clock_seconds());
}

static void on_signal(evutil_socket_t number, short what, void *context) {
    (void)number, (void)what;
    Server *server = context;
    refusal_set(&server->stopping, 503, NULL, "The server is shutting down.");
    event_base_loopbreak(server->base);
}

static void on_alarm(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    Server *server = context;
    refusal_set(&server->stopping, 503, NULL, "The engine has failed: %s", server->calls.server->alarm);
    calls_fail(&server->calls, &server->stopping);
}

static struct event *watch(Server *server, int source, short what, event_callback_fn callback) {
    struct event *event = event_new(server->base, source, (short)(what | EV_PERSIST), callback, server);
    CHECK(event && event_add(event, NULL) == 0);
    return event;
}

static struct event *start_pulse(Server *server) {
    struct event *event = event_new(server->base, -1, EV_PERSIST, on_pulse, server);
    long micros = (long)(server->calls.server->pulse_seconds * 1e6);
    server->pulse.at = clock_seconds();
    CHECK(event && (!micros || event_add(event, &(struct timeval){micros / 1000000, micros % 1000000}) == 0));
    return event;
}

static void serve(Server *server, const Listener *listener) {
    struct event *engine = watch(server, engine_event_fd(server->calls.server->engine), EV_READ, on_engine);
    struct event *interrupt = watch(server, SIGINT, EV_SIGNAL, on_signal);
    struct event *terminate = watch(server, SIGTERM, EV_SIGNAL, on_signal);
    struct event *pulse = start_pulse(server);
    const ServerOptions *options = server->calls.server;
    if (options->alarm)
        CHECK(event_base_once(server->base, options->alarm_fd, EV_READ, on_alarm, server, NULL) == 0);
    log_info("Listening on %s", listener->url);
    CHECK(event_base_dispatch(server->base) == 0);

    /* From here a second signal ends the process at once, in case the device hangs. */
    event_free(interrupt);
    event_free(terminate);
    event_free(pulse);
    if (server->calls.server->pulse_seconds > 0) on_pulse(-1, 0, server);
    log_info("Shutting down");
    calls_fail(&server->calls, &server->stopping);
    while (server->calls.count) event_base_loop(server->base, EVLOOP_ONCE);
    event_base_loop(server->base, EVLOOP_NONBLOCK); /* writes as much as the sockets take without waiting */
    event_free(engine);
}

/* Each client holds a descriptor, and the usual soft limit is only 1,024. */
static void allow_many_clients(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
    limit.rlim_cur = limit.rlim_max;
    (void)setrlimit(RLIMIT_NOFILE, &limit);
}

bool server_run(Listener *listener, const ServerOptions *options, Error *error) {
    signal(SIGPIPE, SIG_IGN);
    allow_many_clients();
    Server server = {.base = event_base_new(), .calls.server = options};
    if (!server.base) return error_set(error, "cannot start the event loop");
    HttpServerOptions http_options = {
        .base = server.base,
        .listening_fd = listener->fd,
        .tls = listener->tls,
        .on_request = on_request,
        .context = &server,
        .request_id_headers = options->request_id_headers,
        .access_log = !options->no_access_log,
    };
    server.calls.metrics = metrics_new();
    server.calls.workers = workers_open(server.base, error);
    server.calls.compilers = server.calls.workers ? workers_open(server.base, error) : NULL;
    if (options->tokenizer && options->eos_count)
        server.calls.compiler = grammar_compiler_open(options->tokenizer, options->vocab, options->eos_tokens,
                                                      options->eos_count);
    HttpServer *http = server.calls.compilers ? http_server_open(&http_options, error) : NULL;
    bool started = http != NULL;
    if (started) serve(&server, listener);
    http_server_close(http);
    workers_close(server.calls.workers);
    workers_close(server.calls.compilers);
    grammar_compiler_close(server.calls.compiler);
    free(server.calls.metrics);
    event_base_free(server.base);
    return started;
}
