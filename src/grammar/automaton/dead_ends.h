/* The derivative of an AND or an EXCEPT may have no string although it is not NOTHING, as when the rest of a
 * pattern no longer fits a length. A model that was let in there could not go on. */
#pragma once

#include "grammar/automaton/store.h"

/* As term_edges, but they may lead to dead ends. In edges.c. */
Edges expand(Terms *terms, Term term);

bool is_dead_end(Terms *terms, Term term);
