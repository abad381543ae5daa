#include "grammar/masker.h"

#include <string.h>

#include "base/memory.h"
#include "grammar/automaton/edges.h"
#include "grammar/syntax/regex.h"

enum {
    KEPT_MASKS = 8,
    MAX_ROWS = 1 << 14,
    MAX_FRONTIER = 256, /* states that one run of plain characters may lead to */
};

/* A state's edges, by byte. */
typedef struct {
    Term next[256];
} Row;

struct Masker {
    Terms *terms;
    const Vocabulary *vocabulary;
    Term plain_character;

    Row *rows;
    size_t row_count, row_capacity;
    TermList row_of; /* by state: one more than its row's index, or 0 */
    Term *path;      /* by depth in the trie: the state there */
    uint32_t *path_rows;

    Term kept_states[KEPT_MASKS]; /* NOTHING in a free place */
    uint64_t last_used[KEPT_MASKS], uses;
    uint32_t *kept_masks;
};

Masker *masker_open(Terms *terms, const Vocabulary *vocabulary) {
    Masker *masker = xmalloc(sizeof *masker);
    *masker = (Masker){terms,
                       vocabulary,
                       regex_term(terms, PLAIN_CLASS, SPELL_RAW),
                       .path = xcalloc(vocabulary->longest + 1, sizeof(Term)),
                       .path_rows = xcalloc(vocabulary->longest + 1, sizeof(uint32_t)),
                       .kept_masks = xcalloc(KEPT_MASKS * vocabulary->mask_words, sizeof(uint32_t))};
    return masker;
}

void masker_close(Masker *masker) {
    if (!masker) return;
    free(masker->rows);
    free(masker->row_of.items);
    free(masker->path);
    free(masker->path_rows);
    free(masker->kept_masks);
    free(masker);
}

static uint32_t add_row(Masker *masker, Term state) {
    while (masker->row_of.count <= state) term_list_push(&masker->row_of, 0);
    Edges edges = term_edges(masker->terms, state);
    terms_spend(masker->terms, 8);
    RESERVE(masker->rows, masker->row_capacity, masker->row_count + 1);
    Row *row = &masker->rows[masker->row_count];
    memset(row, 0, sizeof *row);
    for (uint32_t i = 0; i < edges.count; i++) {
        Edge edge = terms_edge(masker->terms, edges, i);
        for (uint32_t byte = edge.low; byte <= MIN(edge.high, 255); byte++) row->next[byte] = edge.to;
    }
    masker->row_of.items[state] = ++masker->row_count;
    return masker->row_count - 1;
}

static inline uint32_t find_row(Masker *masker, Term state) {
    if (state < masker->row_of.count && masker->row_of.items[state]) return masker->row_of.items[state] - 1;
    return add_row(masker, state);
}

/* Drops all rows but those of the path down to `depth`. */
static void drop_rows(Masker *masker, size_t depth) {
    masker->row_of.count = 0;
    masker->row_count = 0;
    for (size_t i = 0; i <= depth; i++) masker->path_rows[i] = find_row(masker, masker->path[i]);
}

static void walk(Masker *masker, const Trie *trie, Term state, uint32_t *mask) {
    size_t most_rows = MAX_ROWS + masker->vocabulary->longest;
    masker->path[0] = state;
    masker->path_rows[0] = find_row(masker, state);
    for (uint32_t at = 0; at < trie->count;) {
        TrieNode node = trie->nodes[at];
        Term next = masker->rows[masker->path_rows[node.depth]].next[node.byte];
        if (next == NOTHING) {
            at = node.end;
            continue;
        }
        if (node.token != NO_TOKEN) add_token(mask, node.token);
        if (node.end == ++at) continue;
        if (masker->row_count >= most_rows) drop_rows(masker, node.depth);
        masker->path[node.depth + 1] = next;
        masker->path_rows[node.depth + 1] = find_row(masker, next);
    }
}

/* Whether the state takes every string of `sample`. Adds the states after them to `reached`. */
static bool takes_all(Terms *terms, Term state, Term sample, TermList *reached) {
    if (sample == EMPTY) {
        for (size_t i = 0; i < reached->count; i++)
            if (reached->items[i] == state) return true;
        term_list_push(reached, state);
        return reached->count <= MAX_FRONTIER;
    }
    Edges wanted = term_edges(terms, sample);
    Edges offered = term_edges(terms, state);
    uint32_t at = 0;
    for (uint32_t i = 0; i < wanted.count; i++) {
        Edge want = terms_edge(terms, wanted, i);
        while (want.low <= want.high) {
            while (at < offered.count && terms_edge(terms, offered, at).high < want.low) at++;
            if (at == offered.count) return false;
            Edge offer = terms_edge(terms, offered, at);
            if (offer.low > want.low || !takes_all(terms, offer.to, want.to, reached)) return false;
            want.low = offer.high + 1;
        }
    }
    return true;
}

/* A breadth-first search, one character at a time. */
static bool takes_all_plain(Masker *masker, Term state) {
    TermList reached = {0};
    term_list_push(&reached, state);
    bool takes = true;
    size_t done = 0;
    for (int length = 0; length < PLAIN_CHARACTERS && takes; length++)
        for (size_t end = reached.count; done < end && takes; done++)
            takes = takes_all(masker->terms, reached.items[done], masker->plain_character, &reached);
    free(reached.items);
    return takes;
}

static void add_whole_tokens(Masker *masker, Term state, uint32_t *mask) {
    Edges edges = term_edges(masker->terms, state);
    for (uint32_t i = 0; i < edges.count; i++) {
        Edge edge = terms_edge(masker->terms, edges, i);
        for (uint32_t symbol = MAX(edge.low, FIRST_TOKEN); symbol <= edge.high; symbol++)
            if (has_token(masker->vocabulary->usable, (int32_t)(symbol - FIRST_TOKEN)))
                add_token(mask, (int32_t)(symbol - FIRST_TOKEN));
    }
}

static void compute(Masker *masker, Term state, uint32_t *mask) {
    const Vocabulary *vocabulary = masker->vocabulary;
    bool plain = takes_all_plain(masker, state), whole = term_allows_empty(masker->terms, state);
    for (size_t i = 0; i < vocabulary->mask_words; i++)
        mask[i] = (plain ? vocabulary->plain[i] : 0) | (whole ? vocabulary->ends[i] : 0);
    walk(masker, plain ? &vocabulary->others : &vocabulary->all, state, mask);
    add_whole_tokens(masker, state, mask);
}

void masker_fill(Masker *masker, Term state, uint32_t *mask) {
    size_t words = masker->vocabulary->mask_words;
    int place = 0;
    for (int i = 0; i < KEPT_MASKS && masker->kept_states[place] != state; i++)
        if (masker->kept_states[i] == state || masker->last_used[i] < masker->last_used[place]) place = i;
    uint32_t *kept = masker->kept_masks + place * words;
    if (masker->kept_states[place] != state) compute(masker, state, kept);
    masker->kept_states[place] = state;
    masker->last_used[place] = ++masker->uses;
    memcpy(mask, kept, words * sizeof *mask);
}

Term masker_after(Masker *masker, Term state, int32_t token) {
    Terms *terms = masker->terms;
    if (has_token(masker->vocabulary->ends, token)) return term_allows_empty(terms, state) ? EMPTY : NOTHING;
    size_t size;
    const char *bytes = tokenizer_token_bytes(masker->vocabulary->tokenizer, token, &size);
    return term_or(terms, term_after_bytes(terms, state, bytes, size),
                   term_after(terms, state, FIRST_TOKEN + token));
}
