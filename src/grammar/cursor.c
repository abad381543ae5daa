#include "grammar/cursor.h"

#include "base/log.h"
#include "base/memory.h"
#include "grammar/compiled.h"
#include "grammar/masker.h"

enum {
    TOOL_SECONDS = 1,
    GARBAGE_BYTES = 8 << 20, /* that may build up before the live terms move to a new store */
};

struct Cursor {
    const Compiled *compiled;
    const atomic_bool *abandoned;
    atomic_bool *compiling;
    Terms *terms; /* NULL before the first mask */
    Masker *masker;
    Term state;
    size_t needed_bytes; /* of the store after its first masks, which a new one would need again */
};

Cursor *cursor_open(const Grammar *grammar, const atomic_bool *abandoned, atomic_bool *compiling) {
    Cursor *cursor = xmalloc(sizeof *cursor);
    *cursor = (Cursor){.compiled = grammar_compiled(grammar), .abandoned = abandoned, .compiling = compiling};
    return cursor;
}

void cursor_close(Cursor *cursor) {
    masker_close(cursor->masker);
    terms_close(cursor->terms);
    free(cursor);
}

static Term resolve(void *context, Terms *terms, uint32_t index) {
    Cursor *cursor = context;
    const json_t *rule = json_array_get(cursor->compiled->deferred, index);
    GrammarCompiler *compiler = cursor->compiled->compiler;
    Effort effort = {TOOL_SECONDS, false, cursor->abandoned};
    Grammar *grammar;
    Error error = {"it was abandoned"};
    *cursor->compiling = true;
    if (!grammar_compile(compiler, json_string_value(json_object_get(rule, "text")), effort, &grammar,
                         &error)) {
        log_warning("Tool '%.100s': its whole schema is passed over: %s",
                    json_string_value(json_object_get(rule, "tool")), error.message);
        (void)grammar_compile(compiler, json_string_value(json_object_get(rule, "fallback")), effort,
                              &grammar, &error);
    }
    *cursor->compiling = false;
    if (!grammar) return terms_fail(terms, "%s", error.message);
    Term term = term_copy(terms, grammar_compiled(grammar)->terms, grammar_compiled(grammar)->root);
    grammar_free(grammar);
    return term;
}

/* Starts a new store with only what `state` needs of `from`. */
static void move_in(Cursor *cursor, const Terms *from, Term state) {
    Terms *terms = terms_open();
    terms_limit(terms, MASK_PATIENCE_SECONDS, cursor->abandoned);
    terms_resolve_with(terms, resolve, cursor);
    cursor->state = term_copy(terms, from, state);
    masker_close(cursor->masker);
    terms_close(cursor->terms);
    cursor->terms = terms;
    cursor->masker = masker_open(terms, cursor->compiled->vocabulary);
    cursor->needed_bytes = 0;
}

int cursor_advance(Cursor *cursor, Tokens accepted, Tokens drafts, uint32_t *masks, Error *error) {
    if (!cursor->terms)
        move_in(cursor, cursor->compiled->terms, cursor->compiled->root);
    else if (terms_bytes(cursor->terms) > 2 * cursor->needed_bytes + GARBAGE_BYTES)
        move_in(cursor, cursor->terms, cursor->state);
    else
        terms_limit(cursor->terms, MASK_PATIENCE_SECONDS, cursor->abandoned);

    for (int i = 0; i < accepted.count; i++)
        cursor->state = masker_after(cursor->masker, cursor->state, accepted.ids[i]);
    size_t words = cursor->compiled->vocabulary->mask_words;
    Term state = cursor->state;
    masker_fill(cursor->masker, state, masks);
    int depth = 0;
    for (; depth < drafts.count && has_token(masks + depth * words, drafts.ids[depth]); depth++) {
        state = masker_after(cursor->masker, state, drafts.ids[depth]);
        masker_fill(cursor->masker, state, masks + (depth + 1) * words);
    }
    if (!cursor->needed_bytes) cursor->needed_bytes = terms_bytes(cursor->terms);
    if (!terms_failed(cursor->terms)) return depth + 1;
    error_format(error, "%s", terms_failed(cursor->terms));
    return 0;
}
