#include "cli/perplexity/scores.h"

#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/json.h"
#include "base/log.h"
#include "base/memory.h"

enum { PROGRESS_SECONDS = 10 };

static JsonWriter begin_request(const Client *client, Buffer *body) {
    JsonWriter json = {.out = body};
    json_begin_object(&json, NULL);
    json_write_string(&json, "model", client->model);
    return json;
}

/* Ends the request and frees it. Returns the reply, or NULL. */
static json_t *send_request(const Client *client, const char *path, JsonWriter *request, Error *error) {
    json_end_object(request);
    Buffer text = {0};
    json_t *reply = client_post(client, path, request->out->data, &text, error)
                        ? json_read_text(buffer_text(&text), text.size, error)
                        : NULL;
    if (!reply) error_prepend(error, "%s", path);
    buffer_free(&text);
    buffer_free(request->out);
    return reply;
}

static json_t *tokenize(const Client *client, const char *text, bool add_special_tokens, Error *error) {
    Buffer body = {0};
    JsonWriter request = begin_request(client, &body);
    json_write_string(&request, "prompt", text);
    json_write_bool(&request, "add_special_tokens", add_special_tokens);
    json_t *reply = send_request(client, "/tokenize", &request, error);
    if (!reply) return NULL;
    json_t *tokens = json_object_get(reply, "tokens");
    tokens = json_is_array(tokens) ? json_incref(tokens) : NULL;
    if (!tokens) error_format(error, "/tokenize gave no list of tokens");
    json_decref(reply);
    return tokens;
}

/* What comes before a word's own tokens. Some tokenizers also put one after them. */
static json_t *find_start(const Client *client, Error *error) {
    json_t *word = tokenize(client, "a", false, error);
    json_t *start = word ? tokenize(client, "a", true, error) : NULL;
    size_t count = 0;
    while (count < json_array_size(start) &&
           !json_equal(json_array_get(start, count), json_array_get(word, 0)))
        count++;
    while (json_array_size(start) > count) json_array_remove(start, count);
    json_decref(word);
    return start;
}

bool scores_tokenize(const Client *client, const Buffer *text, TokenizedText *tokenized, Error *error) {
    tokenized->start = find_start(client, error);
    if (tokenized->start) tokenized->tokens = tokenize(client, buffer_text(text), false, error);
    return tokenized->tokens != NULL;
}

void scores_free_tokens(TokenizedText *tokenized) {
    json_decref(tokenized->start);
    json_decref(tokenized->tokens);
    tokenized->start = tokenized->tokens = NULL;
}

/* `place` maps the ids of the token and of the likeliest one to their logprobs. On a tie the lower id counts.
 */
static bool read_score(json_t *place, json_int_t token, TokenScore *score) {
    bool found = false;
    double top_logprob = 0;
    score->top_token = -1;
    const char *key;
    json_t *entry;
    json_object_foreach(place, key, entry) {
        const json_t *number = json_object_get(entry, "logprob");
        if (!json_is_number(number)) return false;
        int32_t id = (int32_t)strtol(key, NULL, 10);
        double logprob = json_number_value(number);
        if (id == token) score->logprob = logprob;
        found |= id == token;
        if (score->top_token < 0 || logprob > top_logprob ||
            (logprob == top_logprob && id < score->top_token)) {
            score->top_token = id;
            top_logprob = logprob;
        }
    }
    return found;
}

/* Scores the prompt's tokens from `first` on. */
static bool score_piece(const Client *client, const json_t *prompt, size_t first, TokenScores *scores,
                        Error *error) {
    Buffer body = {0};
    JsonWriter request = begin_request(client, &body);
    json_write_value(&request, "prompt", prompt);
    json_write_int(&request, "max_tokens", 1);
    json_write_int(&request, "prompt_logprobs", 1);
    json_t *reply = send_request(client, "/v1/completions", &request, error);
    const json_t *places =
        json_object_get(json_array_get(json_object_get(reply, "choices"), 0), "prompt_logprobs");
    bool ok =
        reply &&
        (json_array_size(places) == json_array_size(prompt) ||
         error_set(error,
                   "the reply has prompt_logprobs for %zu of %zu tokens; the server must support that field",
                   json_array_size(places), json_array_size(prompt)));
    for (size_t i = first; ok && i < json_array_size(prompt); i++) {
        TokenScore score;
        ok = read_score(json_array_get(places, i), json_integer_value(json_array_get(prompt, i)), &score) ||
             error_set(error, "the reply has no finite logprob for a token of the prompt");
        if (!ok) break;
        RESERVE(scores->all, scores->capacity, scores->count + 1);
        scores->all[scores->count++] = score;
    }
    json_decref(reply);
    return ok;
}

bool scores_collect(const Client *client, const TokenizedText *text, size_t count, TokenScores *scores,
                    Error *error) {
    size_t start = json_array_size(text->start);
    double logged_at = clock_seconds();
    for (size_t done = 0; done < count;) {
        json_t *prompt = json_copy(text->start);
        while (done < count && json_array_size(prompt) < text->window)
            json_array_append(prompt, json_array_get(text->tokens, done++));
        bool ok = score_piece(client, prompt, MAX(start, 1), scores, error);
        json_decref(prompt);
        if (!ok) return false;
        if (clock_seconds() - logged_at < PROGRESS_SECONDS) continue;
        log_info("Scored %zu of %zu tokens", done, count);
        logged_at = clock_seconds();
    }
    return true;
}
