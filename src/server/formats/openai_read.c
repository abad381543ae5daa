#include "server/formats/openai.h"

#include <limits.h>
#include <math.h>
#include <string.h>

#include "backend/mask_bits.h"
#include "base/memory.h"
#include "server/constraints/restriction.h"
#include "server/http/http.h"

enum { MAX_STOP_BYTES = 16 << 10 };

static void read_sampling(Request *request, const Fields *fields) {
    Sampling *sampling = &request->sampling;
    double temperature = field_number(fields, "temperature", 0, 1e6, sampling->temperature);
    /* As in vLLM, since dividing by less could overflow the logits. */
    sampling->temperature = (float)(temperature > 0 ? fmax(temperature, 0.01) : 0);
    sampling->top_p = (float)field_number(fields, "top_p", 1e-30, 1, sampling->top_p);
    sampling->min_p = (float)field_number(fields, "min_p", 0, 1, sampling->min_p);
    int64_t top_k = field_int(fields, "top_k", -1, INT64_MAX, sampling->top_k);
    sampling->top_k = top_k > 0 && top_k < request->server->vocab ? (int32_t)top_k : 0;
    sampling->repetition_penalty =
        (float)field_number(fields, "repetition_penalty", 1e-6, 1e6, sampling->repetition_penalty);
    sampling->presence_penalty =
        (float)field_number(fields, "presence_penalty", -2, 2, sampling->presence_penalty);
    sampling->frequency_penalty =
        (float)field_number(fields, "frequency_penalty", -2, 2, sampling->frequency_penalty);
    int64_t seed = field_int(fields, "seed", INT64_MIN, INT64_MAX, -1);
    request->seeded = seed != -1;
    if (request->seeded) sampling->seed = (uint64_t)seed;
    request->samples = (int)field_int(fields, "n", 1, MAX_SAMPLES, 1);
    if (field_int(fields, "best_of", 1, INT_MAX, 1) > request->samples)
        refusal_set_field(fields->refusal, "best_of", "this version returns every sample; use `n` alone");
}

/* Only the plain spelling is an id, so distinct keys are distinct tokens. -1 for anything else. */
static long parse_id(const char *key) {
    size_t digits = strspn(key, "0123456789");
    return digits && digits < 10 && !key[digits] && (key[0] != '0' || digits == 1) ? strtol(key, NULL, 10)
                                                                                   : -1;
}

static bool read_biases(Request *request, const Fields *fields) {
    json_t *object = field_object(fields, "logit_bias").object, *value;
    if (json_object_size(object) > MAX_BIASES)
        return refuse_field(fields->refusal, "logit_bias", "expected at most %d tokens, found %zu",
                            MAX_BIASES, json_object_size(object));
    request->biases = xcalloc(json_object_size(object) + 1, sizeof *request->biases);
    const char *key;
    json_object_foreach(object, key, value) {
        long token = parse_id(key);
        if (token < 0 || token >= request->server->vocab)
            return refuse_field(fields->refusal, "logit_bias",
                                "expected a token id in the vocabulary (0 to %d), found \"%.40s\"",
                                request->server->vocab - 1, key);
        if (!json_is_number(value))
            return refuse_field(fields->refusal, "logit_bias", "expected a number for token %s, found %s",
                                key, json_type_name(value));
        double bias = fmin(fmax(json_number_value(value), -100), 100);
        request->biases[request->bias_count++] = (TokenBias){(int32_t)token, (float)bias};
    }
    return true;
}

static bool read_stop_strings(Request *request, const Fields *fields) {
    json_t *stop = field_value(fields, "stop");
    if (!stop) return true;
    request->stop_strings = json_is_array(stop) ? json_incref(stop) : json_pack("[O]", stop);
    size_t bytes = 0;
    for (size_t i = 0; i < json_array_size(request->stop_strings); i++) {
        const json_t *string = json_array_get(request->stop_strings, i);
        if (!json_string_length(string))
            return refuse_field(fields->refusal, "stop", "expected one or more strings, found %s",
                                json_is_string(string) ? "an empty one" : json_type_name(string));
        bytes += json_string_length(string);
    }
    if (bytes > MAX_STOP_BYTES)
        return refuse_field(fields->refusal, "stop", "expected at most %d bytes in all, found %zu",
                            MAX_STOP_BYTES, bytes);
    if (bytes && !request->server->tokenizer)
        return refuse_field(fields->refusal, "stop", "this server has no tokenizer; use stop_token_ids");
    return true;
}

static bool read_stop_tokens(Request *request, const Fields *fields) {
    const ServerOptions *server = request->server;
    TokenList *stops = &request->stop_tokens;
    const json_t *list = field_value(fields, "stop_token_ids");
    if (list && !fields_read_tokens(fields, "stop_token_ids", list, server->vocab, stops)) return false;
    if (stops->count + server->eos_count > MAX_BANS)
        return refuse_field(fields->refusal, "stop_token_ids", "expected at most %d tokens, found %zu",
                            MAX_BANS - server->eos_count, stops->count);
    request->ignore_eos = field_bool(fields, "ignore_eos", false);
    RESERVE(stops->ids, stops->capacity, stops->count + server->eos_count + 1);
    for (int i = 0; i < server->eos_count && !request->ignore_eos; i++)
        stops->ids[stops->count++] = server->eos_tokens[i];
    return true;
}

static void read_lengths(Request *request, const Fields *fields) {
    int least = request->echo || request->may_skip_output ? 0 : 1;
    request->max_tokens = (int)field_int(fields, "max_tokens", least, INT_MAX, NO_MAX_TOKENS);
    request->max_tokens =
        (int)field_int(fields, "max_completion_tokens", least, INT_MAX, request->max_tokens);
    request->min_tokens = (int)field_int(fields, "min_tokens", 0, INT_MAX, 0);
    request->truncate_to = (int)field_int(fields, "truncate_prompt_tokens", -1, request->server->max_len, 0);
    const char *side = field_string(fields, "truncation_side");
    request->truncate_right = side && strcmp(side, "right") == 0;
    if (side && !request->truncate_right && strcmp(side, "left") != 0)
        refusal_set_field(fields->refusal, "truncation_side", "expected \"left\" or \"right\"");
}

/* Until min_tokens, the stop tokens are banned. */
static void check_something_is_allowed(const Request *request, const Fields *fields) {
    if (!request->restriction.allowed || !request->min_tokens) return;
    int vocab = request->server->vocab;
    uint32_t *rest = xmemdup(request->restriction.allowed, mask_words(vocab) * sizeof *rest);
    for (size_t i = 0; i < request->stop_tokens.count; i++) mask_forbid(rest, request->stop_tokens.ids[i]);
    if (mask_is_empty(rest, vocab))
        refusal_set_field(
            fields->refusal, "min_tokens",
            "every token of `allowed_token_ids` ends the reply; allow another, or leave this out");
    free(rest);
}

static void read_streaming(Request *request, const Fields *fields) {
    request->stream = field_bool(fields, "stream", false);
    Fields options = field_object(fields, "stream_options");
    if (json_object_size(options.object) && !request->stream)
        refusal_set_field(fields->refusal, "stream_options", "it needs `stream` to be true");
    request->stream_usage =
        field_bool(&options, "include_usage", false) || request->server->force_include_usage;
    request->usage_in_every_chunk =
        field_bool(&options, "continuous_usage_stats", false) && request->stream_usage;
    if (!request->stream) return;
    if (request->prompt_logprobs > 0)
        refusal_set_field(fields->refusal, "prompt_logprobs",
                          "they cannot be streamed; set `stream` to false");
    request->prompt_logprobs = NO_LOGPROBS;
}

static void read_scheduling(Request *request, const Fields *fields) {
    request->priority = (int)field_int(fields, "priority", INT_MIN, INT_MAX, 0);
    if (request->priority && !request->server->by_priority)
        refusal_set_field(fields->refusal, "priority", "it needs a server with --scheduling-policy priority");
    const char *salt = field_string(fields, "cache_salt"), *id = field_string(fields, "request_id");
    if (salt && (!*salt || strlen(salt) > 1024))
        refusal_set_field(fields->refusal, "cache_salt", "expected 1 to 1024 bytes, found %zu", strlen(salt));
    if (id && strlen(id) > MAX_REQUEST_ID_BYTES)
        refusal_set_field(fields->refusal, "request_id", "expected at most %d bytes, found %zu",
                          MAX_REQUEST_ID_BYTES, strlen(id));
    if (salt) request->cache_salt = xstrdup(salt);
    if (id) request->id = xstrdup(id);
}

int openai_read_top(const Request *request, const Fields *fields, const char *name, int fallback) {
    const ServerOptions *server = request->server;
    if (!field_value(fields, name)) return fallback;
    int top = (int)field_int(fields, name, -1, INT_MAX, 0);
    top = top < 0 ? server->vocab : MIN(top, server->vocab);
    if (top > server->max_logprobs)
        refusal_set_field(fields->refusal, name,
                          "this server gives at most %d alternatives; see --max-logprobs",
                          server->max_logprobs);
    return top;
}

void openai_read_fields(Request *request, const Fields *fields) {
    /* Ignoring these would give a reply that looks right and is not what was asked for. */
    static const char *const unsupported[] = {"use_beam_search", "logits_processors", "logprob_token_ids",
                                              NULL};
    fields_refuse_unsupported(fields, unsupported);
    Fields repetition = field_object(fields, "repetition_detection");
    if (field_int(&repetition, "max_pattern_size", 0, INT_MAX, 0))
        refusal_set_field(fields->refusal, "repetition_detection",
                          "this version does not support it; use `repetition_penalty` or `max_tokens`");
    restriction_read(request, fields);
    read_sampling(request, fields);
    read_biases(request, fields);
    read_stop_strings(request, fields);
    read_stop_tokens(request, fields);
    read_lengths(request, fields);
    check_something_is_allowed(request, fields);
    read_scheduling(request, fields);
    request->add_special_tokens = field_bool(fields, "add_special_tokens", request->add_special_tokens);
    request->skip_special_tokens =
        field_bool(fields, "skip_special_tokens", !request->server->keep_special_tokens);
    request->include_stop = field_bool(fields, "include_stop_str_in_output", false);
    request->return_token_ids = field_bool(fields, "return_token_ids", false);
    request->tokens_as_ids = field_bool(fields, "return_tokens_as_token_ids", false);
    request->prompt_logprobs = openai_read_top(request, fields, "prompt_logprobs", NO_LOGPROBS);
    read_streaming(request, fields);
}
