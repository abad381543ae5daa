/* What the compiler hands to matchers. */
#pragma once

#include "base/json.h"
#include "grammar/automaton/terms.h"
#include "grammar/grammar.h"
#include "grammar/vocabulary.h"

typedef struct {
    GrammarCompiler *compiler;
    const Vocabulary *vocabulary;
    int processors; /* of this machine */
    Terms *terms;   /* only ever copied from */
    Term root;
    json_t *deferred; /* the rules of that type, by index */
} Compiled;

const Compiled *grammar_compiled(const Grammar *grammar);
Grammar *grammar_share(const Grammar *grammar); /* one more reference, for grammar_free */
