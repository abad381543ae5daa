/* Byte strings as a tree of their prefixes. Node 0 is the empty prefix. A zeroed Trie is empty. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { TRIE_NO_VALUE = -1 };

typedef struct {
    int32_t child, sibling; /* 0 for none */
    int32_t value;          /* of the string that ends here */
    uint8_t byte;
} TrieNode;

typedef struct {
    TrieNode *nodes;
    size_t count, capacity;
    int32_t first[256]; /* the children of node 0, which most bytes of a text go no further than */
} Trie;

/* An empty string is left out, and a repeated one keeps its first value. Free `nodes` afterwards. */
void trie_add(Trie *trie, const char *text, size_t size, int32_t value);

/* The node that `byte` leads to, or 0. */
static inline int32_t trie_step(const Trie *trie, int32_t node, uint8_t byte) {
    if (!node) return trie->first[byte];
    node = trie->nodes[node].child;
    while (node && trie->nodes[node].byte != byte) node = trie->nodes[node].sibling;
    return node;
}

/* The value of the longest string that starts `text`, whose size goes to `length`; or TRIE_NO_VALUE. */
static inline int32_t trie_longest(const Trie *trie, const char *text, size_t size, size_t *length) {
    int32_t value = TRIE_NO_VALUE, node = 0;
    for (size_t i = 0; i < size && (node = trie_step(trie, node, (uint8_t)text[i])); i++) {
        if (trie->nodes[node].value == TRIE_NO_VALUE) continue;
        value = trie->nodes[node].value;
        *length = i + 1;
    }
    return value;
}
