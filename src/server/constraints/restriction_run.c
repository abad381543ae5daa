/* The constraint that holds a sequence to its Restriction, on the engine's thread. */
#include "server/constraints/restriction.h"

#include <string.h>

#include "backend/mask_bits.h"
#include "base/memory.h"
#include "text/token_list.h"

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
        may_close |= mask_allows(mask, restriction->thinking_close.ids[i]);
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
            mask_forbid(mask, words->ids[end - 1]);
        start = end + 1;
    }
}

static void fill_mask(Constraint *constraint, int depth, uint32_t *mask) {
    Restrictor *restrictor = (Restrictor *)constraint;
    const Restriction *restriction = &restrictor->request->restriction;
    int vocab = restrictor->request->server->vocab;
    size_t bytes = mask_words(vocab) * sizeof *mask;
    if (restrictor->inner)
        restrictor->inner->fill_mask(restrictor->inner, depth, mask);
    else if (restriction->allowed)
        memcpy(mask, restriction->allowed, bytes);
    else
        memset(mask, 0xFF, bytes);

    if (!restrictor->narrowed) restrictor->narrowed = xmalloc(bytes);
    uint32_t *narrowed = restrictor->narrowed;
    int32_t due = due_after_drafts(restrictor, depth, mask);
    if (due != NO_TOKEN && mask_allows(mask, due)) {
        memset(narrowed, 0, bytes);
        mask_allow(narrowed, due);
    } else {
        memcpy(narrowed, mask, bytes);
        ban_words(&restriction->bad_words, restrictor->output.ids, restrictor->output.count + depth,
                  narrowed);
    }
    if (!mask_is_empty(narrowed, vocab)) memcpy(mask, narrowed, bytes);
}

static bool accept_token(Constraint *constraint, int32_t token) {
    Restrictor *restrictor = (Restrictor *)constraint;
    token_list_push(&restrictor->output, token);
    follow_thinking(&restrictor->thinking, restrictor->request, token);
    return !restrictor->inner || restrictor->inner->accept(restrictor->inner, token);
}

static void expect(Constraint *constraint, const int32_t *drafts, int count) {
    Restrictor *restrictor = (Restrictor *)constraint;
    for (int i = 0; i < count; i++) token_list_push(&restrictor->output, drafts[i]);
    restrictor->output.count -= count;
    if (restrictor->inner) restrictor->inner->expect(restrictor->inner, drafts, count);
}

static bool is_behind(Constraint *constraint, bool token_in_flight) {
    Constraint *inner = ((Restrictor *)constraint)->inner;
    return inner && inner->is_behind(inner, token_in_flight);
}

static bool is_late(Constraint *constraint) {
    Constraint *inner = ((Restrictor *)constraint)->inner;
    return inner && inner->is_late(inner);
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
    *restrictor =
        (Restrictor){.constraint = {fill_mask, accept_token, expect, free_restrictor, is_behind, is_late},
                     .inner = options->constraint,
                     .request = request};
    Thinking *thinking = &restrictor->thinking;
    if (has_budget) thinking->parser = parser_open(&request->parsing, 0, &thinking->turn);
    options->constraint = &restrictor->constraint;
}
