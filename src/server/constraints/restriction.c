#include "server/constraints/restriction.h"

#include <limits.h>
#include <string.h>

#include "base/memory.h"

/* Every word is looked at for every token, on the engine's thread. */
enum { MAX_BAD_WORDS = 1024, MAX_BAD_WORD_BYTES = 256 };

static void append_token(TokenList *tokens, int32_t token) {
    RESERVE(tokens->ids, tokens->capacity, tokens->count + 1);
    tokens->ids[tokens->count++] = token;
}

static bool has_token(const uint32_t *mask, int32_t token) { return mask[token / 32] >> token % 32 & 1; }
static void set_token(uint32_t *mask, int32_t token) { mask[token / 32] |= 1U << token % 32; }
static void clear_token(uint32_t *mask, uint32_t token) { mask[token / 32] &= ~(1U << token % 32); }

static bool read_allowed(Request *request, const Fields *fields) {
    const json_t *list = field_value(fields, "allowed_token_ids");
    if (!list) return true;
    TokenList tokens = {0};
    bool ok =
        fields_read_tokens(fields, "allowed_token_ids", list, request->server->vocab, &tokens) &&
        (tokens.count || refuse_field(fields->refusal, "allowed_token_ids", "expected at least one token"));
    request->restriction.allowed = xcalloc(mask_words(request->server->vocab), sizeof(uint32_t));
    for (size_t i = 0; ok && i < tokens.count; i++) set_token(request->restriction.allowed, tokens.ids[i]);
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
            append_token(words, NO_TOKEN);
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

/* The reply's parser belongs to another thread and lags behind, so the budget follows one of its own. */
typedef struct {
    Parser *parser; /* NULL unless thinking may still have to be ended */
    Turn turn;
    int thought;   /* tokens */
    size_t forced; /* tokens of the closing mark */
} Thinking;

static int32_t due_token(const Thinking *thinking, const Restriction *restriction) {
    bool due = thinking->parser && parser_is_thinking(thinking->parser) &&
               thinking->thought >= restriction->thinking_budget;
    return due ? restriction->thinking_close.ids[thinking->forced] : NO_TOKEN;
}

static void follow_thinking(Thinking *thinking, const Request *request, int32_t token) {
    if (!thinking->parser) return;
    thinking->forced = token == due_token(thinking, &request->restriction) ? thinking->forced + 1 : 0;
    thinking->thought += parser_is_thinking(thinking->parser);
    size_t size;
    const char *bytes = tokenizer_token_bytes(request->server->tokenizer, token, &size);
    parser_push(thinking->parser, bytes, size);
    bool is_over = !parser_is_thinking(thinking->parser) && (thinking->thought || thinking->turn.count);
    if (!is_over && thinking->forced < request->restriction.thinking_close.count) return;
    parser_close(thinking->parser);
    thinking->parser = NULL;
}

static void free_thinking(Thinking *thinking) {
    parser_close(thinking->parser);
    turn_free(&thinking->turn);
}

typedef struct {
    Constraint constraint;
    Constraint *inner; /* or NULL */
    const Request *request;
    uint32_t *narrowed;
    TokenList output; /* the drafts lie past its count */
    Thinking thinking;
} Restrictor;

/* A parser cannot take tokens back, so drafts go to a new one, after the whole output. That is worth doing
 * only in the few steps in which the budget may run out and `mask` lets it act. */
static int32_t due_after_drafts(const Restrictor *restrictor, int depth, const uint32_t *mask) {
    const Request *request = restrictor->request;
    const Restriction *restriction = &request->restriction;
    if (depth == 0) return due_token(&restrictor->thinking, restriction);
    if (!restrictor->thinking.parser || restrictor->thinking.thought + depth < restriction->thinking_budget)
        return NO_TOKEN;
    bool may_close = false;
    for (size_t i = 0; i < restriction->thinking_close.count; i++)
        may_close |= has_token(mask, restriction->thinking_close.ids[i]);
    if (!may_close) return NO_TOKEN;

    Thinking ahead = {0};
    ahead.parser = parser_open(&request->parsing, 0, &ahead.turn);
    for (size_t i = 0; i < restrictor->output.count + depth; i++)
        follow_thinking(&ahead, request, restrictor->output.ids[i]);
    int32_t due = due_token(&ahead, restriction);
    free_thinking(&ahead);
    return due;
}

/* A word's last token is banned when the output ends with its others. */
static void ban_words(const TokenList *words, const int32_t *output, size_t count, uint32_t *mask) {
    for (size_t start = 0, end = 0; end < words->count; end++) {
        if (words->ids[end] != NO_TOKEN) continue;
        size_t others = end - start - 1;
        if (others <= count &&
            (!others || memcmp(words->ids + start, output + count - others, others * sizeof(int32_t)) == 0))
            clear_token(mask, (uint32_t)words->ids[end - 1]);
        start = end + 1;
    }
}

static void fill_mask(Constraint *constraint, int depth, uint32_t *mask) {
    Restrictor *restrictor = (Restrictor *)constraint;
    const Restriction *restriction = &restrictor->request->restriction;
    int vocab = restrictor->request->server->vocab, words = mask_words(vocab);
    size_t bytes = words * sizeof *mask;
    if (restrictor->inner)
        restrictor->inner->fill_mask(restrictor->inner, depth, mask);
    else if (restriction->allowed)
        memcpy(mask, restriction->allowed, bytes);
    else
        memset(mask, 0xFF, bytes);

    if (!restrictor->narrowed) restrictor->narrowed = xmalloc(bytes);
    uint32_t *narrowed = restrictor->narrowed, any = 0;
    int32_t due = due_after_drafts(restrictor, depth, mask);
    if (due != NO_TOKEN && has_token(mask, due)) {
        memset(narrowed, 0, bytes);
        set_token(narrowed, due);
    } else {
        memcpy(narrowed, mask, bytes);
        ban_words(&restriction->bad_words, restrictor->output.ids, restrictor->output.count + depth,
                  narrowed);
    }
    for (int i = 0; i < words && !any; i++) any = narrowed[i];
    if (any) memcpy(mask, narrowed, bytes);
}

static bool accept_token(Constraint *constraint, int32_t token) {
    Restrictor *restrictor = (Restrictor *)constraint;
    append_token(&restrictor->output, token);
    follow_thinking(&restrictor->thinking, restrictor->request, token);
    return !restrictor->inner || restrictor->inner->accept(restrictor->inner, token);
}

static void expect(Constraint *constraint, const int32_t *drafts, int count) {
    Restrictor *restrictor = (Restrictor *)constraint;
    for (int i = 0; i < count; i++) append_token(&restrictor->output, drafts[i]);
    restrictor->output.count -= count;
    if (restrictor->inner) restrictor->inner->expect(restrictor->inner, drafts, count);
}

static bool is_behind(Constraint *constraint, bool token_in_flight) {
    Constraint *inner = ((Restrictor *)constraint)->inner;
    return inner && inner->is_behind(inner, token_in_flight);
}

static void free_restrictor(Constraint *constraint) {
    Restrictor *restrictor = (Restrictor *)constraint;
    if (restrictor->inner) restrictor->inner->free(restrictor->inner);
    free_thinking(&restrictor->thinking);
    free(restrictor->output.ids);
    free(restrictor->narrowed);
    free(restrictor);
}

void restriction_apply(const Request *request, SequenceOptions *options) {
    const Restriction *restriction = &request->restriction;
    bool has_budget = restriction->thinking_close.count && restriction->thinking_budget < options->max_tokens;
    if (!has_budget && !restriction->allowed && !restriction->bad_words.count) return;
    Restrictor *restrictor = xmalloc(sizeof *restrictor);
    *restrictor = (Restrictor){.constraint = {fill_mask, accept_token, expect, free_restrictor, is_behind},
                               .inner = options->constraint,
                               .request = request};
    Thinking *thinking = &restrictor->thinking;
    if (has_budget) thinking->parser = parser_open(&request->parsing, 0, &thinking->turn);
    options->constraint = &restrictor->constraint;
}
