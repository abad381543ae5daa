#include "server/request.h"

#include <limits.h>
#include <string.h>

#include "base/memory.h"
#include "server/access.h"
#include "text/detokenizer.h"

/* Bounds the memory that one request's prompts, and their logprobs, can take. */
enum { MAX_PROMPT_ENTRIES = 1 << 23 };

void request_init(Request *request, const ServerOptions *server) {
    *request = (Request){.server = server,
                         .samples = 1,
                         .sampling = server->sampling,
                         .max_tokens = NO_MAX_TOKENS,
                         .default_max_tokens = INT_MAX,
                         .skip_special_tokens = true,
                         .logprobs = NO_LOGPROBS,
                         .prompt_logprobs = NO_LOGPROBS};
}

void request_free(Request *request) {
    for (size_t i = 0; i < request->prompt_count; i++) {
        free(request->prompts[i].tokens.ids);
        buffer_free(&request->prompts[i].text);
    }
    free(request->prompts);
    free(request->biases);
    free(request->cache_salt);
    free(request->stop_tokens.ids);
    json_decref(request->stop_strings);
    json_decref(request->parsing.tools);
    free(request->structure.text);
    grammar_free(request->structure.grammar);
    free(request->structure.unseen.ids);
    free(request->restriction.allowed);
    free(request->restriction.bad_words.ids);
    free(request->restriction.thinking_close.ids);
    free(request->id);
    json_decref(request->remembered);
}

bool request_check_model(const ServerOptions *server, const Fields *fields) {
    const char *model = field_string(fields, "model");
    if (!model || !*model) return fields_ok(fields);
    for (int i = 0; i < server->name_count; i++)
        if (strcmp(model, server->names[i]) == 0) return true;
    return refuse(fields->refusal, 404, "model", "The model `%.200s` does not exist. This server has `%s`.",
                  model, server->names[0]);
}

char *request_cache_salt(const Request *request) {
    return access_cache_salt(&request->server->access, request->api_key, request->cache_salt);
}

int request_prompt_top(const Request *request) {
    return MAX(request->prompt_logprobs, request->echo ? request->logprobs : NO_LOGPROBS);
}

/* The tokens that a prompt must leave free. */
static int output_room(const Request *request) {
    return request->max_tokens == NO_MAX_TOKENS ? 1 : request->max_tokens;
}

/* Clients match this wording, and read its numbers, to decide when to shorten their history. */
static bool refuse_length(const Request *request, const Fields *fields, const char *name, size_t tokens) {
    if (!fields_ok(fields)) return false;
    fields->refusal->overflow.prompt = tokens;
    fields->refusal->overflow.output = (size_t)output_room(request);
    fields->refusal->overflow.context = (size_t)request->server->max_len;
    return refuse(fields->refusal, 400, name,
                  "This model's maximum context length is %d tokens. However, you requested %d output tokens "
                  "and your prompt contains at least %zu input tokens, for a total of at least %zu tokens. "
                  "Shorten the prompt, or ask for fewer output tokens.",
                  request->server->max_len, output_room(request), tokens, tokens + output_room(request));
}

/* Returns whether any token was dropped. */
static bool truncate_prompt(const Request *request, TokenList *tokens) {
    int kept =
        request->truncate_to < 0 ? request->server->max_len - output_room(request) : request->truncate_to;
    if (kept <= 0 || tokens->count <= (size_t)kept) return false;
    if (!request->truncate_right)
        memmove(tokens->ids, tokens->ids + tokens->count - kept, kept * sizeof *tokens->ids);
    tokens->count = tokens->capacity = (size_t)kept;
    tokens->ids = xrealloc(tokens->ids, kept * sizeof *tokens->ids);
    return true;
}

static bool check_total(const Request *request, const Fields *fields, const char *name) {
    size_t tokens = 0, alternatives = (size_t)MAX(request_prompt_top(request), 0);
    for (size_t i = 0; i < request->prompt_count; i++) tokens += request->prompts[i].tokens.count;
    if (tokens * request->samples * (1 + alternatives) <= MAX_PROMPT_ENTRIES) return true;
    return refuse_field(
        fields->refusal, name,
        "the prompts' tokens, times n, times one more than their logprob alternatives, exceed "
        "%d; split the request",
        MAX_PROMPT_ENTRIES);
}

/* `text` is what the tokens were made from, or NULL. */
static bool settle(Request *request, const Fields *fields, const char *name, const char *text, size_t size) {
    const ServerOptions *server = request->server;
    Prompt *prompt = &request->prompts[request->prompt_count - 1];
    TokenList *tokens = &prompt->tokens;
    if (truncate_prompt(request, tokens)) text = NULL;
    if (!tokens->count)
        return refuse_field(fields->refusal, name, "the prompt is empty; expected at least one token");
    if (tokens->count + output_room(request) > (size_t)server->max_len)
        return refuse_length(request, fields, name, tokens->count);

    int wanted = request->max_tokens == NO_MAX_TOKENS ? request->default_max_tokens : request->max_tokens;
    if (server->max_new_tokens) wanted = MIN(wanted, server->max_new_tokens);
    prompt->max_tokens = MIN(wanted, server->max_len - (int)tokens->count);
    if (request->min_tokens > prompt->max_tokens)
        return refuse_field(fields->refusal, "min_tokens",
                            "expected at most max_tokens, which is %d here, found %d", prompt->max_tokens,
                            request->min_tokens);
    if (!check_total(request, fields, name)) return false;

    if (!request->echo && !request->return_prompt_text) return true;
    if (text)
        buffer_append(&prompt->text, text, size);
    else if (server->tokenizer)
        detokenize_all(server->tokenizer, tokens->ids, tokens->count, &prompt->text);
    return true;
}

static TokenList *new_prompt(Request *request) {
    RESERVE(request->prompts, request->prompt_capacity, request->prompt_count + 1);
    Prompt *prompt = &request->prompts[request->prompt_count++];
    *prompt = (Prompt){0};
    return &prompt->tokens;
}

/* `rendering` is that of the text, or NULL for one in which every token counts. */
static bool add_text(Request *request, const Fields *fields, const char *name, const char *text, size_t size,
                     const Rendering *rendering) {
    const ServerOptions *server = request->server;
    if (!server->tokenizer)
        return refuse_field(fields->refusal, name,
                            "this server has no tokenizer; send token ids to /v1/completions");
    size_t token_bytes = tokenizer_max_token_bytes(server->tokenizer);
    if (!request->truncate_to && token_bytes && size / token_bytes > (size_t)server->max_len)
        return refuse_length(request, fields, name, size / token_bytes);

    TokenList *tokens = new_prompt(request);
    Error error;
    char *salt = request_cache_salt(request);
    EncodeOptions options = {request->add_special_tokens, .cache = request->token_cache, .cache_salt = salt};
    bool ok = rendering ? rendering_encode(rendering, server->tokenizer, options, tokens, &error)
                        : tokenizer_encode_with(server->tokenizer, text, size, options, tokens, &error);
    free(salt);
    if (!ok) return refuse_field(fields->refusal, name, "%s", error.message);
    for (size_t i = 0; i < tokens->count; i++)
        if (tokens->ids[i] >= server->vocab)
            return refuse_field(fields->refusal, name,
                                "the text has token %d, but the model's vocabulary ends at %d",
                                tokens->ids[i], server->vocab - 1);
    return settle(request, fields, name, text, size);
}

bool request_add_text(Request *request, const Fields *fields, const char *name, const char *text,
                      size_t size) {
    return add_text(request, fields, name, text, size, NULL);
}

bool request_add_rendering(Request *request, const Fields *fields, const char *name,
                           const Rendering *rendering) {
    return add_text(request, fields, name, buffer_text(&rendering->text), rendering->text.size, rendering);
}

bool request_add_tokens(Request *request, const Fields *fields, const char *name, const json_t *list) {
    return fields_read_tokens(fields, name, list, request->server->vocab, new_prompt(request)) &&
           settle(request, fields, name, NULL, 0);
}

bool request_take_tokens(Request *request, const Fields *fields, const char *name, TokenList *tokens) {
    *new_prompt(request) = *tokens;
    *tokens = (TokenList){0};
    return settle(request, fields, name, NULL, 0);
}
