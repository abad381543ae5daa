#include "cli/bench/arrivals.h"

#include "base/clock.h"
#include "base/json.h"
#include "base/memory.h"

static bool note_arrival(void *context, const json_t *chunk, double now, Error *error) {
    (void)error;
    Arrivals *arrivals = context;
    if (json_array_size(json_object_get(chunk, "choices"))) {
        RESERVE(arrivals->chunk_times, arrivals->capacity, arrivals->chunks + 1);
        arrivals->chunk_times[arrivals->chunks++] = now;
    }
    const json_t *tokens = json_object_get(json_object_get(chunk, "usage"), "completion_tokens");
    if (tokens) arrivals->tokens = json_integer_value(tokens);
    return true;
}

static char *write_request(const Client *client, const int32_t *prompt, int count, int output) {
    Buffer body = {0};
    JsonWriter json = {.out = &body};
    json_begin_object(&json, NULL);
    json_write_string(&json, "model", client->model);
    json_begin_array(&json, "prompt");
    for (int i = 0; i < count; i++) json_write_int(&json, NULL, prompt[i]);
    json_end_array(&json);
    json_write_int(&json, "max_tokens", output);
    json_write_bool(&json, "ignore_eos", true);
    json_write_int(&json, "temperature", 1);
    json_write_double(&json, "top_p", 0.95);
    json_write_bool(&json, "stream", true);
    json_write_raw(&json, "stream_options", "{\"include_usage\":true}");
    json_end_object(&json);
    return buffer_take(&body);
}

bool arrivals_record(const Client *client, const int32_t *prompt, int count, int output, Arrivals *arrivals,
                     Error *error) {
    char *body = write_request(client, prompt, count, output);
    *arrivals = (Arrivals){.sent_at = clock_seconds()};
    bool ok = client_stream(client, "/v1/completions", body, note_arrival, arrivals, error);
    free(body);
    if (ok && (arrivals->tokens != output || !arrivals->chunks))
        ok = error_set(error,
                       "asked for %d tokens, but got %zu chunks and a usage of %lld; the server must honour "
                       "stream, ignore_eos and include_usage",
                       output, arrivals->chunks, (long long)arrivals->tokens);
    return ok || error_wrap(error, "%s/v1/completions", client->url);
}
