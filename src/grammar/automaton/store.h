/* The inside of a store of terms, for the files of this folder. Arrays move as they grow, so no pointer into
 * them outlives a call that makes a term. */
#pragma once

#include "grammar/automaton/edges.h"

typedef enum {
    KIND_NOTHING,
    KIND_EMPTY,
    KIND_RANGE,    /* a symbol from a to b */
    KIND_CONCAT,   /* a, which is no CONCAT, and then b */
    KIND_OR,       /* any of members[a .. a + b), which are sorted */
    KIND_REPEAT,   /* a, from b to c times */
    KIND_AND,      /* a and b */
    KIND_EXCEPT,   /* a but not b */
    KIND_SHORTEST, /* of a */
    KIND_MULTIPLE, /* digits that lead from the remainder b to a multiple of a */
    KIND_RULE,     /* a; the only kind whose part may be newer than itself */
    KIND_DEFERRED, /* the index a */
    KIND_HOLE,     /* stands for what follows a symbol in a, while the edges of a are being worked out */
} Kind;

enum { NEVER = UINT32_MAX, FARTHEST = 1 << 30 };

typedef struct {
    uint32_t a, b, c;
    uint32_t distance; /* about the length of the shortest string: 0 if that is empty, NEVER without one */
    uint32_t first_edge, edge_count;
    uint32_t gathered, searched; /* the stamps of the last visits */
    uint8_t kind;
    bool has_hole : 1;
    bool expanding : 1, left_recursive : 1, expanded : 1;
    bool pruned : 1;         /* none of its edges leads to a dead end */
    bool live : 1, dead : 1; /* of AND and EXCEPT, as far as it is known */
} Node;

typedef struct {
    Edge *items;
    size_t count, capacity;
} EdgeList;

struct Terms {
    Node *nodes;
    size_t count, capacity;
    Term *table; /* open addressing; a power of two in size */
    size_t table_size;
    TermList members;
    EdgeList edges;

    /* Stacks, of which each call uses the top. */
    TermList stack;
    EdgeList pending;
    uint32_t stamp;
    int depth;

    Resolve *resolve;
    void *resolve_context;

    size_t charged_bytes, unchecked_work;
    double seconds, deadline;
    const atomic_bool *abandoned;
    bool failed, out_of_time;
    Error error;
};

/* The term with these parts, which are taken as they are. */
Term store_node(Terms *terms, Kind kind, uint32_t a, uint32_t b, uint32_t c);
uint32_t store_distance(const Terms *terms, const Node *node); /* from those of its parts */

/* Pops the stack down to `base`, and gives the OR of what was there. */
Term store_or_of_stack(Terms *terms, size_t base);

/* AND or EXCEPT, which may turn out to have no string. */
Term store_combine(Terms *terms, Kind kind, Term a, Term b);
