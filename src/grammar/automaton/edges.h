/* A term is also a state of an automaton: its edges lead, for each symbol, to the term of what may follow
 * that symbol, which is known as its derivative. Edges are worked out when they are first asked for, so a
 * grammar costs only as much as the output visits of it. */
#pragma once

#include "base/buffer.h"
#include "grammar/automaton/terms.h"

typedef struct {
    uint32_t low, high; /* symbols */
    Term to;            /* never NOTHING, and never a dead end */
} Edge;

/* Sorted, and apart from each other. Read them with terms_edge. */
typedef struct {
    uint32_t first, count;
} Edges;

Edges term_edges(Terms *terms, Term term);
Edge terms_edge(const Terms *terms, Edges edges, uint32_t index);

/* What may follow the symbol, or the bytes. */
Term term_after(Terms *terms, Term term, uint32_t symbol);
Term term_after_bytes(Terms *terms, Term term, const char *bytes, size_t size);

bool term_matches(Terms *terms, Term term, const char *bytes, size_t size);

/* Appends one of the shortest strings of a term of bytes. In dead_ends.c. */
void term_example(Terms *terms, Term term, Buffer *out);
