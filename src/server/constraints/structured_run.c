#include "server/constraints/structured.h"

#include "backend/mask_bits.h"
#include "base/memory.h"
#include "grammar/matcher.h"
#include "text/token_list.h"

typedef struct {
    Constraint constraint;
    const Request *request;
    Matcher *matcher; /* opened once the sequence runs, so that waiting sequences cost nothing */
    int accepted;
} Follower;

static void forbid_all(uint32_t *mask, const TokenList *tokens) {
    for (size_t i = 0; i < tokens->count; i++) mask_forbid(mask, tokens->ids[i]);
}

static void fill_mask(Constraint *constraint, int depth, uint32_t *mask) {
    Follower *follower = (Follower *)constraint;
    const Request *request = follower->request;
    const ServerOptions *server = request->server;
    matcher_read_mask(follower->matcher, depth, mask);
    bool may_end = mask_allows(mask, server->eos_tokens[0]);
    forbid_all(mask, &request->structure.unseen);
    if (!may_end) return;
    if (follower->accepted + depth < request->min_tokens) {
        forbid_all(mask, &request->stop_tokens);
        if (!mask_is_empty(mask, server->vocab)) return;
    }
    for (int i = 0; i < server->eos_count; i++) mask_allow(mask, server->eos_tokens[i]);
}

static bool accept_token(Constraint *constraint, int32_t token) {
    Follower *follower = (Follower *)constraint;
    follower->accepted++;
    return matcher_accept(follower->matcher, token);
}

static void expect(Constraint *constraint, const int32_t *drafts, int count) {
    matcher_expect(((Follower *)constraint)->matcher, drafts, count);
}

static bool is_behind(Constraint *constraint, bool token_in_flight) {
    Follower *follower = (Follower *)constraint;
    if (!follower->matcher) follower->matcher = matcher_open(follower->request->structure.grammar);
    return matcher_is_behind(follower->matcher, token_in_flight);
}

static bool is_late(Constraint *constraint) { return matcher_is_late(((Follower *)constraint)->matcher); }

static void free_follower(Constraint *constraint) {
    matcher_close(((Follower *)constraint)->matcher);
    free(constraint);
}

void structured_constrain(const Request *request, SequenceOptions *options) {
    if (!request->structure.grammar) return;
    Follower *follower = xmalloc(sizeof *follower);
    *follower = (Follower){.constraint = {fill_mask, accept_token, expect, free_follower, is_behind, is_late},
                           .request = request};
    options->constraint = &follower->constraint;
    options->min_tokens = 0;
}

static bool is_mark(const ParserOptions *parsing, const Tokenizer *tokenizer, int32_t id) {
    const CallMarkup *calls = parsing->calls;
    size_t size;
    const char *bytes = tokenizer_token_bytes(tokenizer, id, &size);
    return parser_reads_mark(parsing, bytes, size) || (calls && calls->text_open &&
                                                       (id == tokenizer_find(tokenizer, calls->text_open) ||
                                                        id == tokenizer_find(tokenizer, calls->text_close)));
}

/* The grammar would count the bytes of a special token, which the reply then drops. */
static void list_unseen(Request *request) {
    const ServerOptions *server = request->server;
    TokenList *unseen = &request->structure.unseen;
    for (int32_t id = 0; request->skip_special_tokens && id < server->vocab; id++) {
        if (!tokenizer_is_special(server->tokenizer, id) || is_mark(&request->parsing, server->tokenizer, id))
            continue;
        token_list_push(unseen, id);
    }
}

bool structured_compile(Request *request, GrammarCompiler *compiler, Effort effort, Refusal *refusal) {
    Structure *structure = &request->structure;
    Error error;
    if (!grammar_compile(compiler, structure->text, effort, &structure->grammar, &error))
        return refuse_field(refusal, structure->field, "%s", error.message);
    if (structure->grammar) list_unseen(request);
    return true;
}
