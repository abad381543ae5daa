#include "text/trie.h"

#include "base/memory.h"

static int32_t add_node(Trie *trie, int32_t sibling, uint8_t byte) {
    CHECK(trie->count < INT32_MAX);
    RESERVE(trie->nodes, trie->capacity, trie->count + 1);
    trie->nodes[trie->count] = (TrieNode){.sibling = sibling, .value = TRIE_NO_VALUE, .byte = byte};
    return (int32_t)trie->count++;
}

void trie_add(Trie *trie, const char *text, size_t size, int32_t value) {
    if (!size) return;
    if (!trie->count) add_node(trie, 0, 0);
    int32_t node = 0;
    for (size_t i = 0; i < size; i++) {
        uint8_t byte = (uint8_t)text[i];
        int32_t next = trie_step(trie, node, byte);
        if (!next) {
            next = add_node(trie, trie->nodes[node].child, byte);
            trie->nodes[node].child = next;
            if (!node) trie->first[byte] = next;
        }
        node = next;
    }
    if (trie->nodes[node].value == TRIE_NO_VALUE) trie->nodes[node].value = value;
}
