/* Compiled grammars over a model's tokens. Any number of threads may call these functions at once. */
#pragma once

#include <stdatomic.h>

#include "text/tokenizer.h"

/* Keeps recent grammars and refusals, up to GRAMMAR_CACHE_BYTES, and compiles equal texts only once. */
typedef struct GrammarCompiler GrammarCompiler;

enum { GRAMMAR_CACHE_BYTES = 64 << 20 };

/* `vocab` is the model's. `end_tokens`, at least one, are copied; a grammar allows them only where it may
 * end. Opening returns at once, and the first grammar waits until the vocabulary is ready. Closing waits
 * until all grammars are freed, also those of matchers that are still winding up. */
GrammarCompiler *grammar_compiler_open(const Tokenizer *tokenizer, int vocab, const int32_t *end_tokens,
                                       int end_count);
void grammar_compiler_close(GrammarCompiler *compiler);

/* Never changes. Any token but an end token counts as its bytes, a special one too. */
typedef struct Grammar Grammar;

typedef struct {
    double seconds; /* of processor time */
    bool is_trial; /* there will be another attempt, so running out of time or having to wait is no refusal */
    const atomic_bool *abandoned; /* stops the work once it is set; or NULL */
} Effort;

/* `text` is from rule_write. False for a grammar that is refused. Otherwise `*grammar` is set, but to NULL if
 * a trial did not suffice or the work was abandoned. */
bool grammar_compile(GrammarCompiler *compiler, const char *text, Effort effort, Grammar **grammar,
                     Error *error);
void grammar_free(Grammar *grammar);
