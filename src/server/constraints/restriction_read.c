#include "server/constraints/restriction.h"

#include <limits.h>
#include <string.h>

#include "backend/mask_bits.h"
#include "base/memory.h"
#include "text/token_list.h"

/* Every word is looked at for every token, on the engine's thread. */
enum { MAX_BAD_WORDS = 1024, MAX_BAD_WORD_BYTES = 256 };

static bool read_allowed(Request *request, const Fields *fields) {
    const json_t *list = field_value(fields, "allowed_token_ids");
    if (!list) return true;
    TokenList tokens = {0};
    bool ok =
        fields_read_tokens(fields, "allowed_token_ids", list, request->server->vocab, &tokens) &&
        (tokens.count || refuse_field(fields->refusal, "allowed_token_ids", "expected at least one token"));
    request->restriction.allowed = xcalloc(mask_words(request->server->vocab), sizeof(uint32_t));
    for (size_t i = 0; ok && i < tokens.count; i++) mask_allow(request->restriction.allowed, tokens.ids[i]);
    free(tokens.ids);
    return ok;
}

/* False, adding nothing, if the model could never write these tokens. */
static bool encode(const ServerOptions *server, const char *text, size_t size, TokenList *tokens) {
    size_t start = tokens->count;
    Error error;
    bool ok = tokenizer_encode(server->tokenizer, text, size, false, tokens, &error) && tokens->count > start;
    for (size_t i = start; i < tokens->count; i++) ok = ok && tokens->ids[i] < server->vocab;
    if (!ok) tokens->count = start;
    return ok;
}

/* A word has other tokens after a space, so it is banned both ways. */
static void add_bad_word(Request *request, const json_t *word) {
    TokenList *words = &request->restriction.bad_words;
    size_t spaces = strspn(json_string_value(word), " ");
    Buffer text = {0};
    buffer_putc(&text, ' ');
    buffer_append(&text, json_string_value(word) + spaces, json_string_length(word) - spaces);
    for (size_t skipped = 0; skipped < 2; skipped++)
        if (encode(request->server, text.data + skipped, text.size - skipped, words))
            token_list_push(words, NO_TOKEN);
    buffer_free(&text);
}

static bool read_bad_words(Request *request, const Fields *fields) {
    const json_t *list = field_value(fields, "bad_words");
    if (list && (!json_is_array(list) || json_array_size(list) > MAX_BAD_WORDS))
        return refuse_field(fields->refusal, "bad_words", "expected an array of at most %d strings",
                            MAX_BAD_WORDS);
    if (json_array_size(list) && !request->server->tokenizer)
        return refuse_field(fields->refusal, "bad_words", "this server has no tokenizer; use logit_bias");
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *word = json_array_get(list, i);
        if (!json_string_length(word) || json_string_length(word) > MAX_BAD_WORD_BYTES)
            return refuse_field(fields->refusal, "bad_words", "expected strings of 1 to %d bytes",
                                MAX_BAD_WORD_BYTES);
        add_bad_word(request, word);
    }
    return true;
}

bool restriction_read(Request *request, const Fields *fields) {
    return read_allowed(request, fields) && read_bad_words(request, fields);
}

bool restriction_read_budget(Request *request, const Fields *fields) {
    const ThinkingMarkup *thinking = request->parsing.thinking;
    Restriction *restriction = &request->restriction;
    restriction->thinking_budget = (int)field_int(fields, "thinking_token_budget", -1, INT_MAX, -1);
    if (restriction->thinking_budget < 0) return fields_ok(fields);
    if (!thinking)
        return refuse_field(fields->refusal, "thinking_token_budget",
                            "it needs a server started with --reasoning-parser");
    if (request->parsing.opening != OPENING_ANSWER)
        (void)encode(request->server, thinking->close, strlen(thinking->close), &restriction->thinking_close);
    return true;
}
