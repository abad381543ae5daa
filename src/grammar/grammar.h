/* Grammars over a model's tokens, through xgrammar. No exception leaves these functions. */
#pragma once

#include "text/tokenizer.h"

/* Keeps recent grammars, so that a repeated schema costs nothing. Any number of threads may compile at once.
 * Opening is instant: the vocabulary is indexed by the first compilation. */
typedef struct GrammarCompiler GrammarCompiler;

/* `vocab` is the model's. `end_tokens`, at least one, are copied; a grammar allows them only where it may
 * end. */
GrammarCompiler *grammar_compiler_open(const Tokenizer *tokenizer, int vocab, const int32_t *end_tokens,
                                       int end_count);
void grammar_compiler_close(GrammarCompiler *compiler);

/* Never changes. Any other token counts as its bytes, a special one too. */
typedef struct Grammar Grammar;

/* `text` is from rule_write. It fails after `seconds` of processor time, which it spends on threads of low
 * priority. A failure is kept like a grammar, so give every call the same limit. */
Grammar *grammar_compile(GrammarCompiler *compiler, const char *text, int seconds, Error *error);
void grammar_free(Grammar *grammar);
