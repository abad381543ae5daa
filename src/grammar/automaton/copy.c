/* Passes over all that a term is made of. None of them recurses, since a chain of rules may be long. */
#include "base/memory.h"
#include "grammar/automaton/store.h"

static uint32_t count_parts(const Node *node) {
    switch (node->kind) {
    case KIND_OR: return node->b;
    case KIND_CONCAT:
    case KIND_AND:
    case KIND_EXCEPT: return 2;
    case KIND_REPEAT:
    case KIND_SHORTEST:
    case KIND_RULE: return 1;
    default: return 0;
    }
}

static Term part_of(const Terms *terms, const Node *node, uint32_t index) {
    if (node->kind == KIND_OR) return terms->members.items[node->a + index];
    return index ? node->b : node->a;
}

/* Lists each term after its parts, as far as recursion allows, and sets its entry of `reached`. */
static TermList list_parts(const Terms *terms, Term root, bool *reached) {
    TermList order = {0}, path = {0}; /* the path has pairs: a term, and how many of its parts are done */
    reached[root] = true;
    term_list_push(&path, root);
    term_list_push(&path, 0);
    while (path.count) {
        Term term = path.items[path.count - 2];
        uint32_t done = path.items[path.count - 1]++;
        const Node *node = &terms->nodes[term];
        if (done == count_parts(node)) {
            term_list_push(&order, term);
            path.count -= 2;
            continue;
        }
        Term part = part_of(terms, node, done);
        if (reached[part]) continue;
        reached[part] = true;
        term_list_push(&path, part);
        term_list_push(&path, 0);
    }
    free(path.items);
    return order;
}

/* Distances only fall, so the passes end. */
void terms_settle(Terms *terms, Term root) {
    bool *reached = xcalloc(terms->count, sizeof *reached);
    TermList order = list_parts(terms, root, reached);
    for (bool changed = true; changed && terms_spend(terms, order.count);) {
        changed = false;
        for (size_t i = 0; i < order.count; i++) {
            Node *node = &terms->nodes[order.items[i]];
            uint32_t distance = store_distance(terms, node);
            changed |= distance < node->distance;
            node->distance = MIN(node->distance, distance);
        }
    }
    free(order.items);
    free(reached);
}

/* A rule gets its body later. */
static Term copy_node(Terms *to, const Terms *from, const Node *node, const Term *copies) {
    size_t base = to->stack.count;
    Term copy;
    switch (node->kind) {
    case KIND_EMPTY: return EMPTY;
    case KIND_CONCAT: return term_concat(to, copies[node->a], copies[node->b]);
    case KIND_OR:
        for (uint32_t i = 0; i < node->b; i++) term_list_push(&to->stack, copies[part_of(from, node, i)]);
        return store_or_of_stack(to, base);
    case KIND_REPEAT: return term_repeat(to, copies[node->a], node->b, node->c);
    case KIND_AND:
    case KIND_EXCEPT:
        copy = store_combine(to, node->kind, copies[node->a], copies[node->b]);
        to->nodes[copy].live = true;
        return copy;
    case KIND_SHORTEST: return term_shortest(to, copies[node->a]);
    case KIND_RULE:
        if (node->a == EMPTY) return EMPTY;
        copy = term_rule(to);
        if (copy != NOTHING) to->nodes[copy].distance = node->distance;
        return copy;
    default: return store_node(to, node->kind, node->a, node->b, node->c);
    }
}

Term term_copy(Terms *to, const Terms *from, Term root) {
    bool *reached = xcalloc(from->count, sizeof *reached);
    free(list_parts(from, root, reached).items);
    Term *copies = xcalloc(from->count, sizeof *copies);
    for (Term term = 0; term < from->count && !to->failed; term++)
        if (reached[term] && from->nodes[term].distance != NEVER)
            copies[term] = copy_node(to, from, &from->nodes[term], copies);
    for (Term term = 0; term < from->count; term++)
        if (copies[term] > EMPTY && from->nodes[term].kind == KIND_RULE)
            term_define(to, copies[term], copies[from->nodes[term].a]);
    Term copy = to->failed ? NOTHING : copies[root];
    free(copies);
    free(reached);
    return copy;
}
