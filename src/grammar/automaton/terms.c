#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "base/mix.h"
#include "grammar/automaton/store.h"
#include "grammar/timing.h"

/* Reading the processor time is a system call. */
enum { WORK_BETWEEN_CHECKS = 1 << 13 };

void term_list_push(TermList *list, Term term) {
    if (list->count == list->capacity) RESERVE(list->items, list->capacity, list->count + 1);
    list->items[list->count++] = term;
}

static Term append_node(Terms *terms, Node node) {
    RESERVE(terms->nodes, terms->capacity, terms->count + 1);
    terms->nodes[terms->count] = node;
    return (Term)terms->count++;
}

Terms *terms_open(void) {
    Terms *terms = xmalloc(sizeof *terms);
    *terms = (Terms){.table_size = 64, .deadline = INFINITY};
    terms->table = xcalloc(terms->table_size, sizeof *terms->table);
    append_node(terms, (Node){.kind = KIND_NOTHING, .distance = NEVER, .expanded = true});
    append_node(terms, (Node){.kind = KIND_EMPTY, .expanded = true});
    return terms;
}

void terms_close(Terms *terms) {
    if (!terms) return;
    free(terms->nodes);
    free(terms->table);
    free(terms->members.items);
    free(terms->edges.items);
    free(terms->stack.items);
    free(terms->pending.items);
    free(terms);
}

void terms_limit(Terms *terms, double seconds, const atomic_bool *abandoned) {
    terms->seconds = seconds;
    terms->deadline = seconds_on(CLOCK_THREAD_CPUTIME_ID) + seconds;
    terms->abandoned = abandoned;
}

Term terms_fail(Terms *terms, const char *format, ...) {
    if (terms->failed) return NOTHING;
    terms->failed = true;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(terms->error.message, sizeof terms->error.message, format, arguments);
    va_end(arguments);
    return NOTHING;
}

const char *terms_failed(const Terms *terms) { return terms->failed ? terms->error.message : NULL; }
bool terms_ran_out_of_time(const Terms *terms) { return terms->out_of_time; }

size_t terms_bytes(const Terms *terms) {
    return sizeof *terms + terms->charged_bytes + terms->capacity * sizeof(Node) +
           (terms->table_size + terms->members.capacity + terms->stack.capacity) * sizeof(Term) +
           (terms->edges.capacity + terms->pending.capacity) * sizeof(Edge);
}

bool terms_spend(Terms *terms, size_t work) {
    terms->unchecked_work += work;
    if (terms->failed || terms->unchecked_work < WORK_BETWEEN_CHECKS) return !terms->failed;
    terms->unchecked_work = 0;
    if (terms_bytes(terms) > MAX_TERMS_BYTES) {
        terms_fail(terms, "the grammar needs more than %d MiB of memory", MAX_TERMS_BYTES >> 20);
    } else if ((terms->abandoned && *terms->abandoned) ||
               seconds_on(CLOCK_THREAD_CPUTIME_ID) > terms->deadline) {
        terms_fail(terms, "the grammar needs more than %g s of processor time", terms->seconds);
        terms->out_of_time = true;
    }
    return !terms->failed;
}

bool terms_charge(Terms *terms, size_t bytes) {
    terms->charged_bytes += bytes;
    return terms_spend(terms, 1 + bytes / 64);
}

static uint32_t sum(uint32_t a, uint32_t b) {
    return a == NEVER || b == NEVER ? NEVER : MIN(a + b, (uint32_t)FARTHEST);
}

static uint32_t digits_to_multiple(uint64_t divisor, uint64_t remainder) {
    uint32_t digits = 0;
    for (uint64_t power = 1; (divisor - remainder * power % divisor) % divisor >= power; power *= 10)
        digits++;
    return digits;
}

uint32_t store_distance(const Terms *terms, const Node *node) {
    const Node *nodes = terms->nodes;
    uint32_t least = NEVER;
    switch (node->kind) {
    case KIND_NOTHING: return NEVER;
    case KIND_EMPTY: return 0;
    case KIND_CONCAT:
    case KIND_AND: return sum(nodes[node->a].distance, nodes[node->b].distance);
    case KIND_OR:
        for (uint32_t i = 0; i < node->b; i++)
            least = MIN(least, nodes[terms->members.items[node->a + i]].distance);
        return least;
    case KIND_REPEAT:
        if (node->b && nodes[node->a].distance == NEVER) return NEVER;
        return (uint32_t)MIN((uint64_t)node->b * nodes[node->a].distance, (uint64_t)FARTHEST);
    case KIND_EXCEPT: return MAX(nodes[node->a].distance, (uint32_t)(nodes[node->b].distance == 0));
    case KIND_SHORTEST:
    case KIND_RULE: return nodes[node->a].distance;
    case KIND_MULTIPLE: return digits_to_multiple(node->a, node->b);
    default: return 1;
    }
}

static uint64_t hash_node(const Terms *terms, const Node *node) {
    if (node->kind != KIND_OR)
        return mix64(((uint64_t)node->a << 32 | node->b) +
                     ((uint64_t)node->c << 4 | node->kind) * 0x1F3D5B79A7ULL);
    uint64_t hash = 0;
    for (uint32_t i = 0; i < node->b; i++) hash = hash * 0x1F3D5B79A7ULL + terms->members.items[node->a + i];
    return mix64(hash);
}

static bool is_same(const Terms *terms, const Node *x, const Node *y) {
    if (x->kind != y->kind || x->b != y->b) return false;
    if (x->kind != KIND_OR) return x->a == y->a && x->c == y->c;
    return memcmp(terms->members.items + x->a, terms->members.items + y->a, x->b * sizeof(Term)) == 0;
}

/* The slot that holds an equal node, or the free one where it belongs. */
static Term *find_slot(const Terms *terms, const Node *node) {
    size_t mask = terms->table_size - 1;
    size_t at = hash_node(terms, node) & mask;
    while (terms->table[at] && !is_same(terms, &terms->nodes[terms->table[at]], node)) at = (at + 1) & mask;
    return &terms->table[at];
}

static void grow_table(Terms *terms) {
    free(terms->table);
    while (terms->table_size < 4 * terms->count) terms->table_size *= 2;
    terms->table = xcalloc(terms->table_size, sizeof *terms->table);
    for (Term term = EMPTY + 1; term < terms->count; term++)
        if (terms->nodes[term].kind != KIND_RULE) *find_slot(terms, &terms->nodes[term]) = term;
}

static bool holds_hole(const Terms *terms, const Node *node) {
    for (uint32_t i = 0; node->kind == KIND_OR && i < node->b; i++)
        if (terms->nodes[terms->members.items[node->a + i]].has_hole) return true;
    return node->kind == KIND_HOLE || (node->kind == KIND_CONCAT && terms->nodes[node->a].has_hole);
}

Term store_node(Terms *terms, Kind kind, uint32_t a, uint32_t b, uint32_t c) {
    if (!terms_spend(terms, 1)) return NOTHING;
    if (2 * terms->count >= terms->table_size) grow_table(terms);
    Node node = {.kind = kind, .a = a, .b = b, .c = c};
    Term *slot = find_slot(terms, &node);
    if (*slot) return *slot;
    node.distance = store_distance(terms, &node);
    node.has_hole = holds_hole(terms, &node);
    *slot = append_node(terms, node);
    return *slot;
}

Term term_range(Terms *terms, uint32_t low, uint32_t high) {
    return low > high ? NOTHING : store_node(terms, KIND_RANGE, low, high, 0);
}

Term term_bytes(Terms *terms, const char *bytes, size_t size) {
    Term term = EMPTY;
    for (; size && term; size--) {
        unsigned char byte = bytes[size - 1];
        term = term_concat(terms, term_range(terms, byte, byte), term);
    }
    return term;
}

Term term_text(Terms *terms, const char *text) { return term_bytes(terms, text, strlen(text)); }

static bool is_star(const Node *node) {
    return node->kind == KIND_REPEAT && !node->b && node->c == UNBOUNDED;
}

/* A star twice in a row is the same as once, and ambiguous rules would pile them up. */
static Term prepend(Terms *terms, Term head, Term tail) {
    const Node *next = &terms->nodes[tail];
    bool repeats = head == tail || (next->kind == KIND_CONCAT && next->a == head);
    if (tail == NOTHING || (repeats && is_star(&terms->nodes[head]))) return tail;
    return store_node(terms, KIND_CONCAT, head, tail, 0);
}

Term term_concat(Terms *terms, Term head, Term tail) {
    if (head == NOTHING || tail == NOTHING || terms->failed) return NOTHING;
    if (head == EMPTY) return tail;
    if (tail == EMPTY) return head;
    size_t base = terms->stack.count;
    for (; terms->nodes[head].kind == KIND_CONCAT; head = terms->nodes[head].b)
        term_list_push(&terms->stack, terms->nodes[head].a);
    tail = prepend(terms, head, tail);
    while (terms->stack.count > base) tail = prepend(terms, terms->stack.items[--terms->stack.count], tail);
    return tail;
}

Term term_concat_array(Terms *terms, const Term *parts, size_t count) {
    Term term = EMPTY;
    while (count) term = term_concat(terms, parts[--count], term);
    return term;
}

Term term_concat_all(Terms *terms, TermList *list) {
    Term term = term_concat_array(terms, list->items, list->count);
    free(list->items);
    *list = (TermList){0};
    return term;
}

static int compare_terms(const void *a, const void *b) {
    return (*(const Term *)a > *(const Term *)b) - (*(const Term *)a < *(const Term *)b);
}

Term store_or_of_stack(Terms *terms, size_t base) {
    size_t count = terms->stack.count - base;
    terms->stack.count = base;
    if (!count || !terms_spend(terms, count)) return NOTHING;
    Term *items = terms->stack.items + base;
    if (count == 1) return items[0];
    qsort(items, count, sizeof *items, compare_terms);
    size_t first = terms->members.count;
    for (size_t i = 0; i < count; i++)
        if (items[i] != (i ? items[i - 1] : NOTHING)) term_list_push(&terms->members, items[i]);
    size_t distinct = terms->members.count - first;
    size_t nodes_before = terms->count;
    Term term = distinct > 1 ? store_node(terms, KIND_OR, first, distinct, 0) : items[count - 1];
    if (terms->count == nodes_before) terms->members.count = first;
    return term;
}

Term term_or(Terms *terms, Term a, Term b) {
    size_t base = terms->stack.count;
    term_list_push(&terms->stack, a);
    term_list_push(&terms->stack, b);
    return store_or_of_stack(terms, base);
}

Term term_or_all(Terms *terms, TermList *list) {
    size_t base = terms->stack.count;
    for (size_t i = 0; i < list->count; i++) term_list_push(&terms->stack, list->items[i]);
    free(list->items);
    *list = (TermList){0};
    return store_or_of_stack(terms, base);
}

Term term_optional(Terms *terms, Term term) { return term_or(terms, EMPTY, term); }

static uint32_t product(uint32_t a, uint32_t b) {
    return (uint32_t)MIN((uint64_t)a * b, (uint64_t)UNBOUNDED);
}

Term term_repeat(Terms *terms, Term term, uint32_t min, uint32_t max) {
    if (min > max) return NOTHING;
    if (!max || term == EMPTY) return EMPTY;
    if (term == NOTHING) return min ? NOTHING : EMPTY;
    if (term_allows_empty(terms, term)) min = 0;
    if (min == 1 && max == 1) return term;

    /* Nested counts that leave no gap are one count, which has far fewer states. */
    const Node *inner = &terms->nodes[term];
    if (inner->kind == KIND_REPEAT && inner->b <= 1)
        return term_repeat(terms, inner->a, inner->b * min, product(inner->c, max));
    return store_node(terms, KIND_REPEAT, term, min, max);
}

Term term_star(Terms *terms, Term term) { return term_repeat(terms, term, 0, UNBOUNDED); }

Term store_combine(Terms *terms, Kind kind, Term a, Term b) {
    bool both = kind == KIND_AND;
    if (a == NOTHING) return NOTHING;
    if (b == NOTHING) return both ? NOTHING : a;
    if (a == b) return both ? a : NOTHING;
    if (a == EMPTY) return term_allows_empty(terms, b) == both ? EMPTY : NOTHING;
    if (b == EMPTY && both) return term_allows_empty(terms, a) ? EMPTY : NOTHING;
    return store_node(terms, kind, a, b, 0);
}

Term term_shortest(Terms *terms, Term term) {
    if (term_allows_empty(terms, term)) return EMPTY;
    return term == NOTHING ? NOTHING : store_node(terms, KIND_SHORTEST, term, 0, 0);
}

Term term_multiple(Terms *terms, uint32_t divisor) { return store_node(terms, KIND_MULTIPLE, divisor, 0, 0); }

Term term_rule(Terms *terms) {
    return terms_spend(terms, 1) ? append_node(terms, (Node){.kind = KIND_RULE, .distance = NEVER}) : NOTHING;
}

void term_define(Terms *terms, Term rule, Term body) {
    if (rule != NOTHING) terms->nodes[rule].a = body;
}

Term term_deferred(Terms *terms, uint32_t index) { return store_node(terms, KIND_DEFERRED, index, 0, 0); }

void terms_resolve_with(Terms *terms, Resolve *resolve, void *context) {
    terms->resolve = resolve;
    terms->resolve_context = context;
}

bool term_allows_empty(const Terms *terms, Term term) { return terms->nodes[term].distance == 0; }
