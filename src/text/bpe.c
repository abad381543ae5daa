#include "text/bpe.h"

#include <string.h>

#include "text/token_list.h"

#define NO_RANK UINT32_MAX

/* The piece as a linked list. `rank` and `merged` describe the merge with the next symbol, if there is one.
 */
typedef struct BpeSymbol {
    int32_t id, previous, next, merged;
    uint32_t rank;
} BpeSymbol;

/* The slot of this pair, or the empty one where it belongs. */
static Merge *find_merge(const Bpe *bpe, int32_t left, int32_t right) {
    uint64_t key = (uint64_t)left << 24 ^ (uint64_t)right;
    for (size_t i = key * 0x9E3779B97F4A7C15ULL >> 36;; i++) {
        Merge *merge = &bpe->merges[i & bpe->merge_mask];
        if (merge->rank == NO_RANK || (merge->left == left && merge->right == right)) return merge;
    }
}

static bool add_merges(Bpe *bpe, const char *at, size_t count, Buffer *joined, Error *error) {
    for (size_t rank = 0; rank < count; rank++) {
        const char *left = at, *right = left + strlen(left) + 1;
        at = right + strlen(right) + 1;
        buffer_truncate(joined, 0);
        buffer_puts(joined, left);
        buffer_puts(joined, right);
        const char *spellings[] = {left, right, joined->data};
        int32_t ids[3];
        for (int i = 0; i < 3; i++) {
            ids[i] = vocabulary_find_spelling(bpe->vocabulary, spellings[i], strlen(spellings[i]));
            if (ids[i] == NO_TOKEN)
                return error_set(error, "model.merges[%zu] needs the token '%s', which model.vocab lacks",
                                 rank, spellings[i]);
        }
        *find_merge(bpe, ids[0], ids[1]) = (Merge){ids[0], ids[1], ids[2], rank};
    }
    return true;
}

bool bpe_init(Bpe *bpe, const Vocabulary *vocabulary, const char *merges, size_t count, Error *error) {
    bpe->vocabulary = vocabulary;
    for (int byte = 0; byte < 256; byte++) {
        bpe->byte_ids[byte] = vocabulary_find_bytes(vocabulary, &(char){(char)byte}, 1);
        bool in_utf8 = byte != 0xC0 && byte != 0xC1 && byte < 0xF5;
        if (in_utf8 && bpe->byte_ids[byte] == NO_TOKEN) bpe->drops_bytes = true;
    }

    size_t slot_count = 2;
    while (2 * slot_count < 3 * count + 3) slot_count *= 2;
    bpe->merge_mask = slot_count - 1;
    bpe->merges = xmalloc(slot_count * sizeof(Merge));
    for (size_t i = 0; i < slot_count; i++) bpe->merges[i] = (Merge){.rank = NO_RANK};

    Buffer joined = {0};
    bool ok = add_merges(bpe, merges, count, &joined, error);
    buffer_free(&joined);
    return ok;
}

void bpe_free(Bpe *bpe) { free(bpe->merges); }

static void heap_push(BpeScratch *scratch, uint64_t key) {
    size_t at = scratch->heap_size++;
    if (at == scratch->heap_capacity) RESERVE(scratch->heap, scratch->heap_capacity, at + 1);
    for (; at && scratch->heap[(at - 1) / 2] > key; at = (at - 1) / 2)
        scratch->heap[at] = scratch->heap[(at - 1) / 2];
    scratch->heap[at] = key;
}

static uint64_t heap_pop(BpeScratch *scratch) {
    uint64_t *heap = scratch->heap;
    size_t size = --scratch->heap_size, at = 0;
    uint64_t least = heap[0], last = heap[size];
    for (size_t child = 1; child < size; child = 2 * at + 1) {
        child += child + 1 < size && heap[child + 1] < heap[child];
        if (heap[child] >= last) break;
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = last;
    return least;
}

/* Queues the merge of a symbol with the next, ordered by rank and then from the left. */
static void offer(const Bpe *bpe, BpeScratch *scratch, int32_t index) {
    BpeSymbol *symbol = &scratch->symbols[index];
    symbol->rank = NO_RANK;
    if (symbol->next < 0) return;
    const Merge *merge = find_merge(bpe, symbol->id, scratch->symbols[symbol->next].id);
    symbol->rank = merge->rank;
    symbol->merged = merge->merged;
    if (merge->rank != NO_RANK) heap_push(scratch, (uint64_t)merge->rank << 32 | (uint32_t)index);
}

void bpe_encode(const Bpe *bpe, const char *piece, size_t size, BpeScratch *scratch, TokenList *tokens) {
    int32_t whole = bpe->ignore_merges ? vocabulary_find_bytes(bpe->vocabulary, piece, size) : NO_TOKEN;
    if (whole != NO_TOKEN) {
        token_list_push(tokens, whole);
        return;
    }

    if (size > scratch->symbol_capacity) RESERVE(scratch->symbols, scratch->symbol_capacity, size);
    BpeSymbol *symbols = scratch->symbols;
    int32_t count = 0;
    for (size_t i = 0; i < size; i++) {
        int32_t id = bpe->byte_ids[(uint8_t)piece[i]];
        if (id == NO_TOKEN) continue;
        symbols[count] = (BpeSymbol){.id = id, .previous = count - 1, .next = count + 1};
        count++;
    }
    if (!count) return;
    symbols[count - 1].next = -1;
    for (int32_t i = 0; i < count; i++) offer(bpe, scratch, i);

    while (scratch->heap_size) {
        uint64_t key = heap_pop(scratch);
        int32_t index = (int32_t)(uint32_t)key;
        BpeSymbol *left = &symbols[index];
        if (left->rank != key >> 32) continue; /* one of the two has merged with another since */
        BpeSymbol *right = &symbols[left->next];
        left->id = left->merged;
        left->next = right->next;
        right->rank = NO_RANK;
        if (left->next >= 0) symbols[left->next].previous = index;
        if (left->previous >= 0) offer(bpe, scratch, left->previous);
        offer(bpe, scratch, index);
    }
    for (int32_t i = 0; i >= 0; i = symbols[i].next) token_list_push(tokens, symbols[i].id);
}

void bpe_scratch_free(BpeScratch *scratch) {
    free(scratch->symbols);
    free(scratch->heap);
}
