#include "server/request_log.h"

#include <inttypes.h>
#include <string.h>

#include "base/log.h"
#include "base/memory.h"
#include "base/utf8.h"
#include "text/detokenizer.h"

enum {
    PART_BYTES = 3600, /* of a long value on one line, which leaves room for the words around it */
    ESCAPE_BYTES = 6,  /* the most that a character takes, as \u202e does */
    IDS_IN_A_PART = PART_BYTES / sizeof "1234567, ",
};

LogId request_log_id(const char *id) {
    LogId word = {0};
    for (size_t i = 0; id[i] && i < LOG_ID_BYTES; i++)
        word.text[i] = (char)(id[i] > ' ' && id[i] <= '~' ? id[i] : '?');
    return word;
}

/* How many bytes of the text fit a line once they are escaped. Counts its characters off `allowed`. */
static size_t measure_part(const char *text, size_t size, int64_t *allowed) {
    size_t taken = 0;
    for (size_t width = 0; 0 < *allowed && taken < size && width < PART_BYTES; --*allowed) {
        uint32_t code;
        taken += utf8_decode(text + taken, size - taken, &code);
        width += code < ' ' || code > '~' ? ESCAPE_BYTES : code == '"' || code == '\\' ? 2 : 1;
    }
    return taken;
}

/* Logs `head "text"tail`. Every line of a long text has the head, and all but the last end in " ...". */
static void log_text(LogLevel level, const char *head, const char *text, size_t size, int64_t allowed,
                     const char *tail) {
    for (bool more = true; more;) {
        size_t part = measure_part(text, size, &allowed);
        more = part < size && allowed > 0;
        Buffer quoted = {0};
        json_write_text(&(JsonWriter){.out = &quoted}, NULL, text, part);
        log_line(level, "%s %s%s", head, quoted.data, more ? " ..." : tail);
        buffer_free(&quoted);
        text += part;
        size -= part;
    }
}

static void log_ids(const char *head, const int32_t *ids, size_t count, int64_t allowed) {
    count = MIN(count, (size_t)allowed);
    for (size_t start = 0; start == 0 || start < count; start += IDS_IN_A_PART) {
        size_t end = MIN(count, start + IDS_IN_A_PART);
        Buffer list = {0};
        for (size_t i = start; i < end; i++) buffer_printf(&list, "%s%d", i > start ? ", " : "", ids[i]);
        log_debug("%s [%s]%s", head, buffer_text(&list), end < count ? " ..." : "");
        buffer_free(&list);
    }
}

bool request_log_shows_prompts(const ServerOptions *server) {
    return server->log.requests && log_shows(LOG_LEVEL_DEBUG);
}

void request_log_body(const ServerOptions *server, const char *id, const Buffer *body) {
    if (!request_log_shows_prompts(server)) return;
    char *head = xasprintf("Request %s JSON body:", request_log_id(id).text);
    log_text(LOG_LEVEL_DEBUG, head, buffer_text(body), body->size, server->log.max_length, "");
    free(head);
}

static void log_prompt(const ServerOptions *server, const char *name, const TokenList *tokens) {
    Buffer head = {0}, text = {0};
    if (server->tokenizer) {
        detokenize_all(server->tokenizer, tokens->ids, tokens->count, &text);
        buffer_printf(&head, "Request %s details: prompt:", name);
        log_text(LOG_LEVEL_DEBUG, head.data, buffer_text(&text), text.size, server->log.max_length, "");
        buffer_truncate(&head, 0);
    }
    buffer_printf(&head, "Request %s details: prompt_token_ids:", name);
    log_ids(head.data, tokens->ids, tokens->count, server->log.max_length);
    buffer_free(&head);
    buffer_free(&text);
}

/* Stop strings and grammars are the user's text, so they are only counted or named. */
static void log_settings(const Request *request, const char *name) {
    const Sampling *sampling = &request->sampling;
    Buffer line = {0};
    buffer_printf(&line,
                  "n=%d, temperature=%g, top_p=%g, top_k=%d, min_p=%g, repetition_penalty=%g, "
                  "presence_penalty=%g, frequency_penalty=%g, max_tokens=%d, min_tokens=%d, stream=%s",
                  request->samples, sampling->temperature, sampling->top_p, sampling->top_k, sampling->min_p,
                  sampling->repetition_penalty, sampling->presence_penalty, sampling->frequency_penalty,
                  request->prompts[0].max_tokens, request->min_tokens, request->stream ? "true" : "false");
    if (request->seeded) buffer_printf(&line, ", seed=%" PRId64, (int64_t)sampling->seed);
    if (request->ignore_eos) buffer_puts(&line, ", ignore_eos=true");
    if (request->logprobs != NO_LOGPROBS) buffer_printf(&line, ", logprobs=%d", request->logprobs);
    if (request->priority) buffer_printf(&line, ", priority=%d", request->priority);
    size_t stops = json_array_size(request->stop_strings), tools = json_array_size(request->parsing.tools);
    if (stops) buffer_printf(&line, ", stop_strings=%zu", stops);
    if (tools) buffer_printf(&line, ", tools=%zu", tools);
    if (request->structure.text) buffer_printf(&line, ", constrained_by=%s", request->structure.field);
    log_info("Received request %s: params: %s", name, line.data);
    buffer_free(&line);
}

/* As in vLLM, one of several prompts or choices has its index after the id. */
static char *name_one_of(const char *id, size_t index, size_t count) {
    return count > 1 ? xasprintf("%s-%zu", request_log_id(id).text, index) : xstrdup(request_log_id(id).text);
}

void request_log_input(const Request *request, const char *id) {
    if (!request->server->log.requests) return;
    log_settings(request, request_log_id(id).text);
    for (size_t i = 0; i < request->prompt_count && request_log_shows_prompts(request->server); i++) {
        char *name = name_one_of(id, i, request->prompt_count);
        log_prompt(request->server, name, &request->prompts[i].tokens);
        free(name);
    }
}

/* The choice's text and tokens from these offsets on. */
static void log_generated(const Choice *choice, const char *id, const char *kind, size_t bytes, size_t tokens,
                          const char *reason) {
    const Request *request = choice->request;
    int64_t allowed = request->server->log.max_length;
    char *name = name_one_of(id, (size_t)choice->index, request->prompt_count * request->samples);
    char *head = xasprintf("Generated response %s%s: output:", name, kind);
    char *tail = xasprintf(", finish_reason: %s", reason);
    log_text(LOG_LEVEL_INFO, head, buffer_text(&choice->text) + bytes, choice->text.size - bytes, allowed,
             tail);
    free(head);
    free(tail);
    if (log_shows(LOG_LEVEL_DEBUG)) {
        size_t count = choice->output.count - tokens;
        int32_t *ids = xcalloc(count + 1, sizeof *ids);
        for (size_t i = 0; i < count; i++) ids[i] = choice->output.scores[tokens + i].token;
        head = xasprintf("Generated response %s%s details: output_token_ids:", name, kind);
        log_ids(head, ids, count, allowed);
        free(head);
        free(ids);
    }
    free(name);
}

void request_log_delta(const Choice *choice, const char *id) {
    if (!choice->request->server->log.deltas) return;
    log_generated(choice, id, " (streaming delta)", choice->sent.text_bytes, choice->sent.tokens,
                  choice->ending ? choice_finish_reason(choice) : "none");
}

void request_log_output(const Choice *choice, const char *id) {
    if (!choice->request->server->log.outputs) return;
    log_generated(choice, id, choice->request->stream ? " (streaming complete)" : "", 0, 0,
                  choice->ending ? choice_finish_reason(choice) : "abort");
}
