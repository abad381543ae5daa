/* Constrained output (docs/tools.md): a request's fields become the text of a grammar, that is
 * compiled, and each of its sequences gets a constraint. */
#pragma once

#include "server/request.h"

/* On a worker, once the rest of the request is read. Sets `structure.text` if anything is constrained. */
bool structured_read(Request *request, const Fields *fields);

/* For a request with `structure.text`. Sets `structure.grammar`, unless grammar_compile leaves it NULL. */
bool structured_compile(Request *request, GrammarCompiler *compiler, Effort effort, Refusal *refusal);

/* Sets the constraint, if the request has a grammar. That takes over `min_tokens`, to let a finished grammar
 * end sooner. The request must outlive the sequence's last token. */
void structured_constrain(const Request *request, SequenceOptions *options);
