#include "server/routes.h"

#include <string.h>
#include <time.h>

#include "base/memory.h"
#include "server/tokenize.h"

typedef struct {
    const char *path;
    const char *methods; /* as the Allow header lists them */
    bool (*report)(const Calls *calls, JsonWriter *json, Refusal *refusal); /* for a route without a body */
    Handler handler;                                                        /* for one with a body */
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
    const ServerOptions *server = calls->server;
    json_begin_object(json, NULL);
    json_write_string(json, "object", "list");
    json_begin_array(json, "data");
    for (int i = 0; i < server->name_count; i++) {
        json_begin_object(json, NULL);
        json_write_string(json, "id", server->names[i]);
        json_write_string(json, "object", "model");
        json_write_int(json, "created", time(NULL));
        json_write_string(json, "owned_by", "vllm"); /* clients choose their dialect by it */
        json_write_string(json, "root", server->model);
        json_write_null(json, "parent");
        json_write_int(json, "max_model_len", server->max_len);
        json_begin_array(json, "permission");
        json_end_array(json);
        json_end_object(json);
    }
    json_end_array(json);
    json_end_object(json);
    return true;
}

static const Route routes[] = {
    {"/v1/chat/completions", "POST", .handler.format = &chat_format},
    {"/v1/completions", "POST", .handler.format = &completions_format},
    {"/tokenize", "POST", .handler.answer = tokenize_answer},
    {"/detokenize", "POST", .handler.answer = detokenize_answer},
    {"/v1/models", "GET, HEAD", .report = report_models},
    {"/health", "GET, HEAD", .report = report_health},
    {"/ping", "GET, HEAD, POST", .report = report_health},
    {"/version", "GET, HEAD", .report = report_version},
    {"/load", "GET, HEAD", .report = report_load},
};

static const Route *find_route(Exchange *exchange, Refusal *refusal) {
    const char *path = exchange_path(exchange), *method = exchange_method(exchange);
    for (const Route *route = routes; route < routes + COUNT_OF(routes); route++) {
        size_t size = strlen(route->path);
        if (strncmp(path, route->path, size) != 0 || path[size + (path[size] == '/')]) continue;
        if (strstr(route->methods, method)) return route;
        exchange_add_header(exchange, "Allow", route->methods);
        refusal_set(refusal, 405, NULL, "%s takes %s, not %s.", route->path, route->methods, method);
        return NULL;
    }
    refusal_set(refusal, 404, NULL, "There is no route %.200s. Chats go to /v1/chat/completions.", path);
    return NULL;
}

void routes_dispatch(Calls *calls, Exchange *exchange) {
    Refusal refusal = {0};
    Buffer out = {0};
    const Route *route = find_route(exchange, &refusal);
    if (route && !route->report)
        calls_start(calls, exchange, &route->handler);
    else if (route && route->report(calls, &(JsonWriter){.out = &out}, &refusal))
        exchange_reply(exchange, 200, &out);
    else
        exchange_refuse(exchange, &refusal);
}
