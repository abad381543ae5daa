/* Which tokens a state allows, and where each leads. It belongs to one store, and keeps what speeds up the
 * next mask there. */
#pragma once

#include "grammar/automaton/terms.h"
#include "grammar/vocabulary.h"

typedef struct Masker Masker;

Masker *masker_open(Terms *terms, const Vocabulary *vocabulary);
void masker_close(Masker *masker);

/* End tokens are allowed where the text is whole, and nothing else after one. The mask means nothing if the
 * store fails. */
void masker_fill(Masker *masker, Term state, uint32_t *mask);
Term masker_after(Masker *masker, Term state, int32_t token);
