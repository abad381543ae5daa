#include "cli/client/client.h"

#include <string.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/memory.h"

enum { MOST_HELD_MIB = 64 };

typedef struct {
    Buffer held; /* an unfinished line, or a refusal's body */
    ChunkSink *sink;
    void *context;
} Stream;

static bool hold(void *context, const HttpReply *reply, const char *bytes, size_t size, Error *error) {
    (void)reply;
    Buffer *held = context;
    buffer_append(held, bytes, size);
    return held->size <= MOST_HELD_MIB << 20 ||
           error_set(error, "the reply has a part of more than %d MiB", MOST_HELD_MIB);
}

static json_t *get_models(const Client *client, HttpReply *reply, Error *error) {
    char *url = xasprintf("%s/v1/models", client->url);
    Buffer body = {0};
    json_t *list = http_get(client->http, url, 0, hold, &body, reply, error)
                       ? json_read_text(buffer_text(&body), body.size, error)
                       : NULL;
    buffer_free(&body);
    free(url);
    return list;
}

bool client_find_model(Client *client, Error *error) {
    if (client->model) return true;
    HttpReply reply;
    json_t *list = get_models(client, &reply, error);
    const char *id = NULL;
    if (list && json_unpack(list, "{s[{ss}]}", "data", "id", &id) != 0)
        error_format(error, "it lists no model, so name one");
    if (id) client->model = xstrdup(id);
    if (!id && reply.status == 401)
        error_prepend(error, "%s/v1/models needs the right %s", client->url, client->key_flag);
    else if (!id)
        error_prepend(error, "%s/v1/models", client->url);
    bool ok = id != NULL;
    json_decref(list);
    return ok;
}

int64_t client_max_model_len(const Client *client) {
    HttpReply reply;
    Error ignored;
    json_t *list = get_models(client, &reply, &ignored);
    const json_t *models = json_object_get(list, "data");
    int64_t length = 0;
    for (size_t i = 0; i < json_array_size(models); i++) {
        const json_t *model = json_array_get(models, i);
        if (json_is_word(json_object_get(model, "id"), client->model))
            length = json_integer_value(json_object_get(model, "max_model_len"));
    }
    json_decref(list);
    return length;
}

bool client_get_metrics(const Client *client, Buffer *page, Error *error) {
    char *url = xasprintf("%s/metrics", client->url);
    HttpReply reply;
    bool ok = http_get(client->http, url, 0, hold, page, &reply, error);
    free(url);
    return ok;
}

bool client_open(Client *client, const char *base_url, const char *model, const char *key, Error *error) {
    *client = (Client){.key_flag = "--api-key"};
    if (strncmp(base_url, "http://", 7) != 0 && strncmp(base_url, "https://", 8) != 0)
        return error_set(error, "--base-url is '%s', but must start with http:// or https://", base_url);
    int size = (int)strlen(base_url);
    if (base_url[size - 1] == '/') size--;
    if (strncmp(base_url + size - 3, "/v1", 3) == 0) size -= 3;
    client->url = xasprintf("%.*s", size, base_url);
    client->http = http_open(key, error);
    if (model) client->model = xstrdup(model);
    return client->http != NULL;
}

bool client_open_by_flags(Client *client, const Flags *flags, Error *error) {
    const char *key = flags_given(flags, "api-key") ? flags_text(flags, "api-key") : getenv("OPENAI_API_KEY");
    return client_open(client, flags_text(flags, "base-url"), flags_text(flags, "model"), key, error) &&
           client_find_model(client, error);
}

void client_close(Client *client) {
    http_close(client->http);
    free(client->url);
    free(client->model);
}

/* Gives the message of an error object, or else the text itself. Always false. */
static bool explain(const char *text, size_t size, Error *error) {
    json_t *body = json_read_text(text, size, error);
    const char *message = json_string_value(json_object_get(json_object_get(body, "error"), "message"));
    error_format(error, "%.*s", (int)MIN(message ? strlen(message) : size, 600), message ? message : text);
    json_decref(body);
    return false;
}

static bool take_line(Stream *stream, const char *line, size_t size, double now, Error *error) {
    if (strncmp(line, "data:", 5) != 0 || line[5 + strspn(line + 5, " ")] == '[') return true; /* [DONE] */
    json_t *chunk = json_read_text(line + 5, size - 5, error);
    if (!chunk) return error_wrap(error, "a chunk is not JSON");
    bool ok = json_object_get(chunk, "error") ? explain(line + 5, size - 5, error)
                                              : stream->sink(stream->context, chunk, now, error);
    json_decref(chunk);
    return ok;
}

static bool take_bytes(void *context, const HttpReply *reply, const char *bytes, size_t size, Error *error) {
    Stream *stream = context;
    double now = clock_seconds();
    if (!hold(&stream->held, reply, bytes, size, error)) return false;
    if (reply->status >= 300) return true;
    char *line = stream->held.data;
    for (char *end; (end = strchr(line, '\n')); line = end + 1)
        if (!take_line(stream, line, (size_t)(end - line), now, error)) return false;
    buffer_consume(&stream->held, (size_t)(line - stream->held.data));
    return true;
}

/* `held` is where `sink` leaves the body of a refusal. */
static bool post(const Client *client, const char *route, const char *body, HttpSink *sink, void *context,
                 const Buffer *held, Error *error) {
    char *url = xasprintf("%s%s", client->url, route);
    HttpReply reply;
    bool ok = http_post(client->http, url, body, sink, context, &reply, error);
    if (reply.status >= 300)
        ok = explain(buffer_text(held), held->size, error) ||
             error_wrap(error, "HTTP status %ld", reply.status);
    free(url);
    return ok;
}

bool client_post(const Client *client, const char *route, const char *body, Buffer *reply, Error *error) {
    return post(client, route, body, hold, reply, reply, error);
}

bool client_stream(const Client *client, const char *route, const char *body, ChunkSink *sink, void *context,
                   Error *error) {
    Stream stream = {.sink = sink, .context = context};
    bool ok = post(client, route, body, take_bytes, &stream, &stream.held, error);
    buffer_free(&stream.held);
    return ok;
}
