/* Each kind of term proposes edges on the stack `pending`. Those may overlap, and are then merged. */
#include "base/memory.h"
#include "grammar/automaton/dead_ends.h"

enum { MAX_DEPTH = 1000, MAX_COMPARED = 32, MAX_COMPARED_PARTS = 8, LAST_SYMBOL = INT32_MAX };

static void push_edge(EdgeList *list, uint32_t low, uint32_t high, Term to) {
    if (to == NOTHING) return;
    if (!list->items || list->count == list->capacity) RESERVE(list->items, list->capacity, list->count + 1);
    list->items[list->count++] = (Edge){low, high, to};
}

Edge terms_edge(const Terms *terms, Edges edges, uint32_t index) {
    return terms->edges.items[edges.first + index];
}

static void propose_concat(Terms *terms, Term head, Term tail) {
    Edges edges = term_edges(terms, head);
    terms_spend(terms, edges.count);
    for (uint32_t i = 0; i < edges.count; i++) {
        Edge edge = terms_edge(terms, edges, i);
        push_edge(&terms->pending, edge.low, edge.high, term_concat(terms, edge.to, tail));
    }
}

static void gather(Terms *terms, Term term, uint32_t stamp) {
    if (terms->nodes[term].gathered == stamp) return;
    terms->nodes[term].gathered = stamp;
    term_list_push(&terms->stack, term);
}

/* A loop finds all the terms in which the first symbol may lie, since they can be a long chain. */
static void propose_alternatives(Terms *terms, Term root) {
    size_t base = terms->stack.count;
    uint32_t stamp = ++terms->stamp;
    gather(terms, root, stamp);
    for (size_t i = base; i < terms->stack.count; i++) {
        const Node *node = &terms->nodes[terms->stack.items[i]];
        if (node->kind == KIND_RULE) gather(terms, node->a, stamp);
        if (node->kind == KIND_CONCAT && term_allows_empty(terms, node->a)) gather(terms, node->b, stamp);
        for (uint32_t m = 0; node->kind == KIND_OR && m < node->b; m++)
            gather(terms, terms->members.items[node->a + m], stamp);
    }
    size_t end = terms->stack.count;
    for (size_t i = base; i < end && terms_spend(terms, 1); i++) {
        Term term = terms->stack.items[i];
        Node node = terms->nodes[term];
        if (node.kind == KIND_CONCAT)
            propose_concat(terms, node.a, node.b);
        else if (node.kind != KIND_OR && node.kind != KIND_RULE)
            propose_concat(terms, term, EMPTY);
    }
    terms->stack.count = base;
}

static void propose_combined(Terms *terms, Node node) {
    Edges left = term_edges(terms, node.a);
    Edges right = term_edges(terms, node.b);
    uint32_t r = 0;
    for (uint32_t l = 0; l < left.count; l++) {
        Edge a = terms_edge(terms, left, l);
        while (a.low <= a.high) {
            while (r < right.count && terms_edge(terms, right, r).high < a.low) r++;
            Edge b = r < right.count ? terms_edge(terms, right, r) : (Edge){a.high + 1, a.high + 1, NOTHING};
            bool shared = b.low <= a.low;
            uint32_t high = MIN(a.high, shared ? b.high : b.low - 1);
            Term to = store_combine(terms, node.kind, a.to, shared ? b.to : NOTHING);
            push_edge(&terms->pending, a.low, high, to);
            a.low = high + 1;
        }
    }
}

static void propose_shortest(Terms *terms, Term inner) {
    Edges edges = term_edges(terms, inner);
    for (uint32_t i = 0; i < edges.count; i++) {
        Edge edge = terms_edge(terms, edges, i);
        push_edge(&terms->pending, edge.low, edge.high, term_shortest(terms, edge.to));
    }
}

static void propose_digits(Terms *terms, Term term, uint32_t divisor, uint32_t remainder) {
    push_edge(&terms->pending, '.', '.', term);
    for (uint32_t digit = 0; digit < 10; digit++)
        push_edge(&terms->pending, '0' + digit, '0' + digit,
                  store_node(terms, KIND_MULTIPLE, divisor, (remainder * 10 + digit) % divisor, 0));
}

static void propose_deferred(Terms *terms, Term term) {
    Term body = terms->resolve(terms->resolve_context, terms, terms->nodes[term].a);
    terms->nodes[term].kind = KIND_RULE;
    term_define(terms, term, body);
    propose_alternatives(terms, term);
}

static void propose(Terms *terms, Term term) {
    Node node = terms->nodes[term];
    switch (node.kind) {
    case KIND_RANGE: push_edge(&terms->pending, node.a, node.b, EMPTY); break;
    case KIND_REPEAT:
        propose_concat(terms, node.a,
                       term_repeat(terms, node.a, node.b - (node.b > 0), node.c - (node.c != UNBOUNDED)));
        break;
    case KIND_AND:
    case KIND_EXCEPT: propose_combined(terms, node); break;
    case KIND_SHORTEST: propose_shortest(terms, node.a); break;
    case KIND_MULTIPLE: propose_digits(terms, term, node.a, node.b); break;
    case KIND_DEFERRED: propose_deferred(terms, term); break;
    default: propose_alternatives(terms, term);
    }
}

/* Whether `wide` plainly has all strings of `narrow`: they differ only in counts near their start. */
static bool covers(const Terms *terms, Term wide, Term narrow) {
    for (int i = 0; i < MAX_COMPARED_PARTS && wide != narrow; i++) {
        const Node *x = &terms->nodes[wide], *y = &terms->nodes[narrow];
        wide = x->kind == KIND_CONCAT ? x->b : EMPTY;
        narrow = y->kind == KIND_CONCAT ? y->b : EMPTY;
        if (x->kind == KIND_CONCAT) x = &terms->nodes[x->a];
        if (y->kind == KIND_CONCAT) y = &terms->nodes[y->a];
        bool repeats = x->kind == KIND_REPEAT && y->kind == KIND_REPEAT && x->a == y->a;
        if (x != y && !(repeats && x->b <= y->b && x->c >= y->c)) return false;
    }
    return wide == narrow;
}

/* A pattern such as (\S+ ?){1,50} would otherwise keep an alternative for each number of rounds so far. */
static void drop_covered(Terms *terms, Term *items, size_t count) {
    terms_spend(terms, count * count / 8);
    for (size_t i = 0; i < count; i++)
        for (size_t other = 0; other < count && items[i] != NOTHING; other++)
            if (other != i && covers(terms, items[other], items[i])) items[i] = NOTHING;
}

/* An OR is taken apart, so that the same set of alternatives is the same term however it came about. */
static Term unite(Terms *terms, const Edge *edges, size_t count) {
    if (count == 1) return edges[0].to;
    size_t base = terms->stack.count;
    for (size_t i = 0; i < count; i++) {
        const Node *node = &terms->nodes[edges[i].to];
        if (node->kind != KIND_OR) term_list_push(&terms->stack, edges[i].to);
        for (uint32_t m = 0; node->kind == KIND_OR && m < node->b; m++)
            term_list_push(&terms->stack, terms->members.items[node->a + m]);
    }
    size_t members = terms->stack.count - base;
    if (members && members <= MAX_COMPARED) drop_covered(terms, terms->stack.items + base, members);
    return store_or_of_stack(terms, base);
}

/* Writes `term` as `rest` or (`hole` and then `loop`). A hole can only stand at the start. */
static void split(Terms *terms, Term term, Term hole, Term *rest, Term *loop) {
    Node node = terms->nodes[term];
    *rest = term == hole ? NOTHING : term;
    *loop = term == hole ? EMPTY : NOTHING;
    if (!node.has_hole || node.kind == KIND_HOLE || !terms_spend(terms, 1)) return;
    if (node.kind == KIND_CONCAT) {
        split(terms, node.a, hole, rest, loop);
        *rest = term_concat(terms, *rest, node.b);
        *loop = term_concat(terms, *loop, node.b);
        return;
    }
    TermList rests = {0}, loops = {0};
    for (uint32_t i = 0; i < node.b; i++) {
        split(terms, terms->members.items[node.a + i], hole, rest, loop);
        term_list_push(&rests, *rest);
        term_list_push(&loops, *loop);
    }
    *rest = term_or_all(terms, &rests);
    *loop = term_or_all(terms, &loops);
}

/* Left recursion leaves the equation X = rest | X loop, whose solution is rest loop* (Arden's rule). */
static Term fill_hole(Terms *terms, Term owner, Term to) {
    Term rest, loop;
    split(terms, to, store_node(terms, KIND_HOLE, owner, 0, 0), &rest, &loop);
    return term_concat(terms, rest, term_star(terms, loop));
}

static int compare_edges(const void *a, const void *b) {
    uint32_t x = ((const Edge *)a)->low, y = ((const Edge *)b)->low;
    return (x > y) - (x < y);
}

static void sort_edges(Edge *edges, size_t count) {
    size_t sorted = 1;
    while (sorted < count && edges[sorted - 1].low <= edges[sorted].low) sorted++;
    if (sorted < count) qsort(edges, count, sizeof *edges, compare_edges);
}

/* Sweeps over the symbols. The proposals that cover the present one are kept at the array's start. */
static Edges merge(Terms *terms, Term owner, Edge *proposed, size_t count) {
    sort_edges(proposed, count);
    EdgeList *out = &terms->edges;
    size_t first = out->count, active = 0, next = 0;
    for (uint32_t low = 0; (active || next < count) && terms_spend(terms, 1);) {
        if (!active) low = proposed[next].low;
        while (next < count && proposed[next].low == low) proposed[active++] = proposed[next++];
        uint32_t high = next < count ? proposed[next].low - 1 : LAST_SYMBOL;
        for (size_t i = 0; i < active; i++) high = MIN(high, proposed[i].high);

        Term to = unite(terms, proposed, active);
        if (terms->nodes[owner].left_recursive) to = fill_hole(terms, owner, to);
        Edge *last = out->count > first ? &out->items[out->count - 1] : NULL;
        if (last && last->to == to && last->high + 1 == low)
            last->high = high;
        else
            push_edge(out, low, high, to);

        size_t kept = 0;
        for (size_t i = 0; i < active; i++)
            if (proposed[i].high > high) proposed[kept++] = proposed[i];
        active = kept;
        low = high + 1;
    }
    return (Edges){first, out->count - first};
}

static Edges edge_to_hole(Terms *terms, Term term) {
    terms->nodes[term].left_recursive = true;
    size_t first = terms->edges.count;
    push_edge(&terms->edges, 0, LAST_SYMBOL, store_node(terms, KIND_HOLE, term, 0, 0));
    return (Edges){first, terms->edges.count - first};
}

Edges expand(Terms *terms, Term term) {
    Node *node = &terms->nodes[term];
    if (node->expanded) return (Edges){node->first_edge, node->edge_count};
    if (node->expanding) return edge_to_hole(terms, term);
    if (terms->depth == MAX_DEPTH) terms_fail(terms, "the grammar nests more than %d levels deep", MAX_DEPTH);
    if (terms->failed) return (Edges){0};

    node->expanding = true;
    terms->depth++;
    size_t base = terms->pending.count;
    propose(terms, term);
    size_t count = terms->pending.count - base;
    Edges edges = count ? merge(terms, term, terms->pending.items + base, count) : (Edges){0};
    terms->pending.count = base;
    terms->depth--;

    /* Edges with another term's hole in them hold only until that is filled. */
    bool lasts = true;
    for (uint32_t i = 0; i < edges.count; i++)
        lasts &= !terms->nodes[terms_edge(terms, edges, i).to].has_hole;
    node = &terms->nodes[term];
    node->expanding = false;
    node->expanded = lasts;
    node->first_edge = edges.first;
    node->edge_count = edges.count;
    return edges;
}

Edges term_edges(Terms *terms, Term term) {
    Edges edges = expand(terms, term);
    const Node *node = &terms->nodes[term];
    if (node->pruned || (node->kind != KIND_AND && node->kind != KIND_EXCEPT)) return edges;

    /* A search may come back to this term, so its edges stay whole until all verdicts are in. */
    terms->depth++;
    for (uint32_t i = 0; i < edges.count; i++) (void)is_dead_end(terms, terms_edge(terms, edges, i).to);
    terms->depth--;
    Edges kept = {terms->edges.count, 0};
    for (uint32_t i = 0; i < edges.count; i++) {
        Edge edge = terms_edge(terms, edges, i);
        if (!terms->nodes[edge.to].dead) push_edge(&terms->edges, edge.low, edge.high, edge.to);
    }
    kept.count = terms->edges.count - kept.first;
    if (kept.count == edges.count) {
        terms->edges.count = kept.first;
        kept = edges;
    }
    terms->nodes[term].pruned = true;
    terms->nodes[term].first_edge = kept.first;
    terms->nodes[term].edge_count = kept.count;
    return kept;
}

Term term_after(Terms *terms, Term term, uint32_t symbol) {
    Edges edges = term_edges(terms, term);
    for (uint32_t i = 0; i < edges.count; i++) {
        Edge edge = terms_edge(terms, edges, i);
        if (symbol <= edge.high) return symbol >= edge.low ? edge.to : NOTHING;
    }
    return NOTHING;
}

Term term_after_bytes(Terms *terms, Term term, const char *bytes, size_t size) {
    for (size_t i = 0; i < size && term != NOTHING && terms_spend(terms, 1); i++)
        term = term_after(terms, term, (unsigned char)bytes[i]);
    return terms->failed ? NOTHING : term;
}

bool term_matches(Terms *terms, Term term, const char *bytes, size_t size) {
    return term_allows_empty(terms, term_after_bytes(terms, term, bytes, size));
}
