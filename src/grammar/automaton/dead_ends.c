/* Two searches for a string of a term. is_dead_end is best-first, and its verdicts stay with the terms;
 * term_example is breadth-first. */
#include "grammar/automaton/dead_ends.h"

#include "base/memory.h"

typedef struct {
    TermList terms, parents; /* by visit */
    uint64_t *heap;          /* a distance in the upper half, and a visit in the lower */
    size_t heap_count, heap_capacity;
    uint32_t stamp;
} Search;

static void visit(Search *search, Terms *terms, Term term, uint32_t parent) {
    terms->nodes[term].searched = search->stamp;
    uint64_t entry = (uint64_t)terms->nodes[term].distance << 32 | search->terms.count;
    term_list_push(&search->terms, term);
    term_list_push(&search->parents, parent);
    RESERVE(search->heap, search->heap_capacity, search->heap_count + 1);
    size_t at = search->heap_count++;
    for (; at && search->heap[(at - 1) / 2] > entry; at = (at - 1) / 2)
        search->heap[at] = search->heap[(at - 1) / 2];
    search->heap[at] = entry;
}

static uint32_t take_nearest(Search *search) {
    uint64_t *heap = search->heap;
    uint64_t nearest = heap[0], last = heap[--search->heap_count];
    size_t at = 0;
    for (size_t child = 1; child < search->heap_count; at = child, child = 2 * at + 1) {
        child += child + 1 < search->heap_count && heap[child + 1] < heap[child];
        if (heap[child] >= last) break;
        heap[at] = heap[child];
    }
    heap[at] = last;
    return (uint32_t)nearest;
}

static bool is_known_to_end(const Node *node) {
    if (node->kind != KIND_AND && node->kind != KIND_EXCEPT) return node->kind != KIND_NOTHING;
    return node->live || node->distance == 0;
}

/* True if one of its edges is known to lead to a string. The others are queued. */
static bool follow_edges(Search *search, Terms *terms, uint32_t from) {
    Edges edges = expand(terms, search->terms.items[from]);
    for (uint32_t i = 0; i < edges.count; i++) {
        Term to = terms_edge(terms, edges, i).to;
        const Node *node = &terms->nodes[to];
        if (is_known_to_end(node)) return true;
        if (!node->dead && node->searched != search->stamp) visit(search, terms, to, from);
    }
    return false;
}

bool is_dead_end(Terms *terms, Term term) {
    if (is_known_to_end(&terms->nodes[term])) return false;
    if (term == NOTHING || terms->nodes[term].dead) return true;
    Search search = {.stamp = ++terms->stamp};
    visit(&search, terms, term, 0);
    bool found = false;
    uint32_t at = 0;
    while (!found && search.heap_count && terms_spend(terms, 8)) {
        at = take_nearest(&search);
        found = follow_edges(&search, terms, at);
    }
    terms->nodes[term].live = found;
    for (; found && at; at = search.parents.items[at]) terms->nodes[search.terms.items[at]].live = true;
    for (size_t i = 0; !found && i < search.terms.count; i++) terms->nodes[search.terms.items[i]].dead = true;
    free(search.terms.items);
    free(search.parents.items);
    free(search.heap);
    return !found;
}

static Term combine(Terms *terms, Kind kind, Term a, Term b) {
    Term term = store_combine(terms, kind, a, b);
    return is_dead_end(terms, term) ? NOTHING : term;
}

Term term_and(Terms *terms, Term a, Term b) { return combine(terms, KIND_AND, a, b); }
Term term_except(Terms *terms, Term kept, Term removed) { return combine(terms, KIND_EXCEPT, kept, removed); }

/* Breadth-first, since distances are only estimates. */
void term_example(Terms *terms, Term term, Buffer *out) {
    TermList states = {0}, parents = {0}, bytes = {0};
    uint32_t stamp = ++terms->stamp;
    term_list_push(&states, term);
    term_list_push(&parents, 0);
    term_list_push(&bytes, 0);
    size_t at = 0;
    for (; at < states.count && !term_allows_empty(terms, states.items[at]) && terms_spend(terms, 8); at++) {
        Edges edges = term_edges(terms, states.items[at]);
        for (uint32_t i = 0; i < edges.count; i++) {
            Edge edge = terms_edge(terms, edges, i);
            if (terms->nodes[edge.to].searched == stamp) continue;
            terms->nodes[edge.to].searched = stamp;
            term_list_push(&states, edge.to);
            term_list_push(&parents, at);
            term_list_push(&bytes, edge.high);
        }
    }
    TermList backwards = {0};
    for (; at && at < states.count; at = parents.items[at]) term_list_push(&backwards, bytes.items[at]);
    while (backwards.count) buffer_putc(out, (char)backwards.items[--backwards.count]);
    free(states.items);
    free(parents.items);
    free(bytes.items);
    free(backwards.items);
}
