/* A model's tokens, arranged for finding those that a grammar allows. It never changes once it is open. */
#pragma once

#include "text/tokenizer.h"

/* Nodes are in the order of a depth-first walk, so tokens that start alike are refused together. */
typedef struct {
    int32_t token; /* that ends here, or NO_TOKEN */
    uint32_t end;  /* the index after the node's last descendant */
    uint32_t depth : 24, byte : 8;
} TrieNode;

typedef struct {
    TrieNode *nodes;
    size_t count, capacity;
} Trie;

/* Nearly all tokens are plain: at most PLAIN_CHARACTERS whole characters, out of PLAIN_CLASS. In free text
 * and in most strings all of those are allowed, which can be seen without looking at each. */
enum { PLAIN_CHARACTERS = 16 };
#define PLAIN_CLASS "[^\\0-\\x1F\"\\\\<]"

typedef struct {
    const Tokenizer *tokenizer;
    int size;
    size_t mask_words, longest; /* the latter in bytes */
    uint32_t *usable;           /* a mask of the tokens that have bytes and do not end the output */
    uint32_t *ends, *plain;     /* masks too */
    Trie all, others;           /* of the usable tokens, and of those that are not plain */
} Vocabulary;

Vocabulary *vocabulary_open(const Tokenizer *tokenizer, int size, const int32_t *end_tokens, int end_count);
void vocabulary_close(Vocabulary *vocabulary);

static inline bool has_token(const uint32_t *mask, int32_t token) {
    return mask[token / 32] >> (token & 31) & 1;
}
static inline void add_token(uint32_t *mask, int32_t token) { mask[token / 32] |= 1U << (token & 31); }
