#include "server/routes.h"

#include <event2/http.h>
#include <string.h>

#include "base/memory.h"
#include "base/words.h"
#include "server/access.h"
#include "server/cache_reset.h"
#include "server/formats/messages.h"
#include "server/formats/responses.h"
#include "server/formats/tokenize.h"
#include "server/models.h"
#include "server/page/page.h"
#include "server/page/stats.h"

typedef struct {
    const char *path;
    const char *methods; /* as the Allow header lists them */
    bool (*report)(const Calls *calls, JsonWriter *json, Refusal *refusal); /* for a route without a body */
    /* for one whose path goes on with a name, which it gets decoded */
    bool (*report_named)(const ServerOptions *server, const char *name, JsonWriter *json, Refusal *refusal);
    void (*start)(Calls *calls, Exchange *exchange); /* for one without a body that answers later */
    Handler handler;                                 /* for one with a body */
    bool keyless;                                    /* for probes and scrapers, which have no key */
    bool unlogged;                                   /* if it succeeds, since the page asks every second */
    const char *content_type;                        /* of a report, if it is not JSON */
    RefusalWriter *write_refusal;                    /* if its errors are not vLLM's */
} Route;

static bool report_health(const Calls *calls, JsonWriter *json, Refusal *refusal) {
    (void)json;
    const char *failure = engine_stats(calls->server->engine).failure;
    return !failure || refuse(refusal, 503, NULL, "The engine has failed: %s", failure);
}

static bool report_version(const Calls *calls, JsonWriter *json, Refusal *refusal) {
    (void)calls, (void)refusal;
    json_begin_object(json, NULL);
    json_write_string(json, "version", NIBBLE_VERSION);
    json_end_object(json);
    return true;
}

static bool report_load(const Calls *calls, JsonWriter *json, Refusal *refusal) {
    (void)refusal;
    json_begin_object(json, NULL);
    json_write_int(json, "server_load", calls->count);
    json_end_object(json);
    return true;
}

static bool report_models(const Calls *calls, JsonWriter *json, Refusal *refusal) {
    (void)refusal;
    models_write_list(calls->server, json);
    return true;
}

static bool report_tokenizer(const Calls *calls, JsonWriter *json, Refusal *refusal) {
    if (!calls->server->tokenizer_info)
        return refuse(refusal, 404, NULL, "This route needs a server with --enable-tokenizer-info-endpoint.");
    json_write_value(json, NULL, calls->server->tokenizer_info);
    return true;
}

static bool report_metrics(const Calls *calls, JsonWriter *json, Refusal *refusal) {
    (void)refusal;
    metrics_write(calls->metrics, calls->server, json->out);
    return true;
}

static bool report_stats(const Calls *calls, JsonWriter *json, Refusal *refusal) {
    (void)refusal;
    stats_write(calls->server, calls->activity, json);
    return true;
}

static const Route routes[] = {
    {"/v1/chat/completions", "POST", .handler.format = &chat_format},
    {"/v1/completions", "POST", .handler.format = &completions_format},
    {"/v1/messages", "POST", .handler.format = &messages_format, .write_refusal = messages_write_refusal},
    {"/v1/messages/count_tokens", "POST", .handler.answer = messages_count_tokens,
     .write_refusal = messages_write_refusal},
    {"/v1/responses", "POST", .handler.format = &responses_format, .write_refusal = responses_write_refusal},
    {"/tokenize", "POST", .handler.answer = tokenize_answer},
    {"/detokenize", "POST", .handler.answer = detokenize_answer},
    {"/tokenizer_info", "GET, HEAD", .report = report_tokenizer},
    {"/v1/models", "GET, HEAD", .report = report_models},
    {"/v1/models/", "GET, HEAD", .report_named = models_write_one},
    {"/health", "GET, HEAD", .report = report_health, .keyless = true},
    {"/ping", "GET, HEAD, POST", .report = report_health, .keyless = true},
    {"/metrics", "GET, HEAD", .report = report_metrics, .keyless = true,
     .content_type = "text/plain; version=0.0.4; charset=utf-8"},
    {"/version", "GET, HEAD", .report = report_version},
    {"/load", "GET, HEAD", .report = report_load},
    {"/stats", "GET, HEAD", .report = report_stats, .unlogged = true},
    {"/reset_prefix_cache", "POST", .start = cache_reset_start},
};

static const Route *find_route(const char *path) {
    for (const Route *route = routes; route < routes + COUNT_OF(routes); route++) {
        size_t size = strlen(route->path);
        if (strncmp(path, route->path, size) != 0) continue;
        if (route->report_named || !path[size + (path[size] == '/')]) return route;
    }
    return NULL;
}

/* A proxy may pass the prefix on or strip it, so a path is tried both ways. */
static const char *path_below_root(const char *root, const char *path) {
    size_t size = root ? strlen(root) : 0;
    if (size && root[size - 1] == '/') size--;
    if (!size || strncmp(path, root, size) != 0) return path;
    return find_route(path + size) || (page_has(path + size) && !find_route(path)) ? path + size : path;
}

/* Any other method gets the 404 that names the right route, as a client with a wrong URL needs. */
static bool asks_for_page(const Exchange *exchange, const char *path) {
    return is_listed("GET HEAD", " ", exchange_method(exchange)) && page_has(path);
}

static bool admit(const AccessOptions *access, const Route *route, Exchange *exchange, Refusal *refusal) {
    if (!(route && route->keyless) && !access_check_key(access, exchange, refusal)) return false;
    if (!route)
        return refuse(refusal, 404, NULL, "There is no route %.200s. Chats go to /v1/chat/completions.",
                      exchange_path(exchange));
    const char *method = exchange_method(exchange);
    if (strstr(route->methods, method)) return true;
    exchange_add_header(exchange, "Allow", route->methods);
    return refuse(refusal, 405, NULL, "%s takes %s, not %s.", route->path, route->methods, method);
}

/* A name with %00 stays as it was sent, since decoding would cut it short. The caller frees the result. */
static char *decode_name(const char *sent) {
    return strstr(sent, "%00") ? xstrdup(sent) : evhttp_uridecode(sent, 0, NULL);
}

static void report(const Calls *calls, const Route *route, const char *path, Exchange *exchange) {
    Refusal refusal = {0};
    Buffer out = {0};
    if (route->content_type) exchange_add_header(exchange, "Content-Type", route->content_type);
    JsonWriter json = {.out = &out};
    char *name = route->report_named ? decode_name(path + strlen(route->path)) : NULL;
    CHECK(name || route->report);
    bool ok = name ? route->report_named(calls->server, name, &json, &refusal)
                   : route->report(calls, &json, &refusal);
    free(name);
    if (ok && route->unlogged) exchange_omit_from_log(exchange);
    if (ok)
        exchange_reply(exchange, 200, &out);
    else
        exchange_refuse(exchange, &refusal);
}

void routes_dispatch(Calls *calls, Exchange *exchange, const Refusal *stopping) {
    const AccessOptions *access = &calls->server->access;
    const char *path = path_below_root(access->root_path, exchange_path(exchange));
    if (!stopping->status && asks_for_page(exchange, path)) {
        page_send(exchange, path);
        return;
    }
    const Route *route = find_route(path);
    if (route && route->write_refusal) exchange_choose_refusal_writer(exchange, route->write_refusal);
    if (!access_apply_cors(access, exchange)) return;
    Refusal refusal = *stopping;
    if (refusal.status) exchange_add_header(exchange, "Connection", "close");
    if (refusal.status || !admit(access, route, exchange, &refusal))
        exchange_refuse(exchange, &refusal);
    else if (route->report || route->report_named)
        report(calls, route, path, exchange);
    else if (route->start)
        route->start(calls, exchange);
    else
        calls_start(calls, exchange, route->path, &route->handler);
}
