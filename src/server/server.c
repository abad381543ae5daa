/* The event loop: starting, running and stopping. */
#include "server/server.h"

#include <malloc.h>
#include <math.h>
#include <signal.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/log.h"
#include "base/memory.h"
#include "server/routes.h"
#include "server/stats_log.h"
#include "text/token_cache.h"

enum {
    FLUSH_SECONDS = 1,   /* for clients to read their errors */
    RELEASE_SECONDS = 10 /* for the engine and the workers to let go of cancelled requests */
};

typedef struct {
    struct event_base *base;
    Calls calls;
    HttpServer *http;
    StatsLog stats_log;
    Refusal stopping; /* set by a signal or a failure; what requests get from then on */
    bool alarmed;     /* whoever raised the alarm ends the process; until then clients hear why */
    double deadline;  /* for open requests, once `stopping` is set */

    uint64_t progress;   /* the engine's steps and pages read from disk, at the last tick */
    int stalled_seconds; /* for which it has stood still with work to do */
    Error hang;          /* empty unless that was too long */
} Server;

static void on_request(void *context, Exchange *exchange) {
    Server *server = context;
    routes_dispatch(&server->calls, exchange, &server->stopping);
}

static void on_engine(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    Server *server = context;
    /* Read first, so that the events that tell each request of the failure are among those taken. */
    const char *failure = engine_stats(server->calls.server->engine).failure;
    calls_take_events(&server->calls);
    if (!failure) return;
    refusal_set(&server->stopping, 503, NULL, "The engine has failed: %s", failure);
    server->deadline = 0;
}

static void on_stats_timer(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    Server *server = context;
    stats_log_write(&server->stats_log, server->calls.server, clock_seconds());
}

/* Counts ticks, so that time in which the process was stopped, as by Ctrl-Z, is not held against the device.
 */
static void on_tick(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    Server *server = context;
    const ServerOptions *options = server->calls.server;
    EngineStats stats = engine_stats(options->engine);
    uint64_t progress = stats.steps + stats.tiers[TIER_DISK].loaded_pages;
    bool stalled = progress == server->progress && stats.running + stats.waiting > 0;
    server->progress = progress;
    server->stalled_seconds = stalled ? server->stalled_seconds + 1 : 0;
    if (server->stalled_seconds <= options->step_seconds || server->hang.message[0]) return;
    error_format(&server->hang,
                 "the device did not finish a step within %d s; if it is only slow, raise "
                 "--distributed-timeout-seconds",
                 options->step_seconds);
    log_error("%s", server->hang.message);
    refusal_set(&server->stopping, 503, NULL, "The engine has failed: %s", server->hang.message);
    server->deadline = 0;
}

static void on_signal(evutil_socket_t number, short what, void *context) {
    (void)what;
    Server *server = context;
    bool patient = number == SIGTERM && !server->stopping.status;
    double grace = patient ? server->calls.server->grace_seconds : 0;
    refusal_set(&server->stopping, 503, NULL, "The server is shutting down.");
    server->deadline = clock_seconds() + grace;
    if (grace > 0 && server->calls.count)
        log_info("Finishing the open requests (%d) within %g s; another signal ends them now",
                 server->calls.count, grace);
}

static void on_alarm(evutil_socket_t fd, short what, void *context) {
    (void)fd, (void)what;
    Server *server = context;
    refusal_set(&server->stopping, 503, NULL, "The engine has failed: %s", server->calls.server->alarm);
    calls_fail(&server->calls, &server->stopping);
    server->alarmed = true;
}

static struct event *watch(Server *server, int source, short what, event_callback_fn callback) {
    struct event *event = event_new(server->base, source, (short)(what | EV_PERSIST), callback, server);
    CHECK(event && event_add(event, NULL) == 0);
    return event;
}

/* With 0 seconds it never fires. */
static struct event *repeat(Server *server, double seconds, event_callback_fn callback) {
    struct event *event = event_new(server->base, -1, EV_PERSIST, callback, server);
    long micros = (long)(seconds * 1e6);
    CHECK(event && (!micros || event_add(event, &(struct timeval){micros / 1000000, micros % 1000000}) == 0));
    return event;
}

static bool is_released(const Server *server) { return !server->calls.count; }
static bool is_flushed(const Server *server) { return http_server_is_flushed(server->http); }
static bool is_drained(const Server *server) {
    return clock_seconds() >= server->deadline || (is_released(server) && is_flushed(server));
}

static bool run_until(Server *server, bool (*is_done)(const Server *), double seconds) {
    const struct timeval slice = {.tv_usec = 20 * 1000};
    for (double end = clock_seconds() + seconds; !is_done(server);) {
        if (clock_seconds() >= end) return false;
        CHECK(event_base_loopexit(server->base, &slice) == 0 && event_base_dispatch(server->base) == 0);
    }
    return true;
}

/* A hung device ends with the process. */
static void end_calls(Server *server) {
    calls_fail(&server->calls, &server->stopping);
    (void)run_until(server, is_flushed, FLUSH_SECONDS);
    if (run_until(server, is_released, RELEASE_SECONDS)) return;
    log_error("The device is still busy after %d s; ending without it", RELEASE_SECONDS);
    _exit(EXIT_FAILURE);
}

static void serve(Server *server, const Listener *listener) {
    struct event *engine = watch(server, engine_event_fd(server->calls.server->engine), EV_READ, on_engine);
    struct event *interrupt = watch(server, SIGINT, EV_SIGNAL, on_signal);
    struct event *terminate = watch(server, SIGTERM, EV_SIGNAL, on_signal);
    const ServerOptions *options = server->calls.server;
    server->stats_log.at = clock_seconds();
    struct event *stats_timer = repeat(server, options->stats_seconds, on_stats_timer);
    struct event *tick = repeat(server, options->step_seconds ? 1 : 0, on_tick);
    if (options->alarm)
        CHECK(event_base_once(server->base, options->alarm_fd, EV_READ, on_alarm, server, NULL) == 0);
    log_info("Listening on %s", listener->url);
    while (!server->stopping.status || server->alarmed)
        CHECK(event_base_loop(server->base, EVLOOP_ONCE) == 0);
    (void)run_until(server, is_drained, INFINITY);

    /* From here another signal ends the process at once. */
    event_free(interrupt);
    event_free(terminate);
    event_free(stats_timer);
    event_free(tick);
    if (server->calls.server->stats_seconds > 0) on_stats_timer(-1, 0, server);
    log_info("Shutting down");
    end_calls(server);
    event_free(engine);
}

/* A token takes about ten bytes. Where the KV cache misses, prefill takes far longer than tokenizing, so a
 * few times its tokens are enough. */
static size_t token_cache_size(const ServerOptions *options) {
    enum { BYTES_PER_KV_TOKEN = 64, MOST_BYTES = 64 << 20 };
    return MIN((size_t)options->page_count * options->page_tokens * BYTES_PER_KV_TOKEN, (size_t)MOST_BYTES);
}

bool server_run(Listener *listener, const ServerOptions *options, Error *error) {
    signal(SIGPIPE, SIG_IGN);
    /* A request frees tens of thousands of small blocks. glibc's fast bins would leave merging them to the
     * next large free, which is often the event thread's, and stall every stream for a millisecond. */
    (void)mallopt(M_MXFAST, 0);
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
        .unlogged_paths = options->unlogged_paths,
        .keep_alive_seconds = options->keep_alive_seconds,
    };
    server.calls.metrics = metrics_new();
    server.calls.activity = activity_new();
    server.calls.workers = workers_open(server.base, error);
    server.calls.compilers = server.calls.workers ? workers_open(server.base, error) : NULL;
    if (options->tokenizer && options->eos_count)
        server.calls.compiler = grammar_compiler_open(options->tokenizer, options->vocab, options->eos_tokens,
                                                      options->eos_count);
    if (options->tokenizer && !options->no_prefix_cache)
        server.calls.token_cache = token_cache_open(token_cache_size(options));
    server.http = server.calls.compilers ? http_server_open(&http_options, error) : NULL;
    bool started = server.http != NULL;
    if (started) serve(&server, listener);
    http_server_close(server.http);
    workers_close(server.calls.workers);
    workers_close(server.calls.compilers);
    grammar_compiler_close(server.calls.compiler);
    token_cache_close(server.calls.token_cache);
    free(server.calls.metrics);
    free(server.calls.activity);
    event_base_free(server.base);
    if (server.hang.message[0]) return error_set(error, "%s", server.hang.message);
    const char *failure = engine_stats(options->engine).failure;
    return started && (!failure || error_set(error, "the device has failed: %s", failure));
}
