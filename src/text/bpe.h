/* Byte-pair merging of one piece of text. Internal to the tokenizer. */
#pragma once

#include "text/vocabulary.h"

typedef struct {
    int32_t left, right, merged;
    uint32_t rank; /* the position in the file's list: lower merges first */
} Merge;

typedef struct {
    const Vocabulary *vocabulary;
    bool ignore_merges;    /* a piece that is itself a token is not merged */
    bool drops_bytes;      /* some byte of UTF-8 has no token */
    int32_t byte_ids[256]; /* NO_TOKEN for a byte that is dropped */
    Merge *merges;         /* [merge_mask + 1], open addressing by (left, right) */
    size_t merge_mask;
} Bpe;

/* Working memory of one thread. Zeroed, it is empty. */
typedef struct {
    struct BpeSymbol *symbols;
    uint64_t *heap;
    size_t symbol_capacity, heap_capacity, heap_size;
} BpeScratch;

/* `merges` holds `count` pairs of spellings, each spelling ended by a NUL. */
bool bpe_init(Bpe *bpe, const Vocabulary *vocabulary, const char *merges, size_t count, Error *error);
void bpe_free(Bpe *bpe);

/* Appends the piece's ids, in O(size log size). `size` is at most INT32_MAX. */
void bpe_encode(const Bpe *bpe, const char *piece, size_t size, BpeScratch *scratch, TokenList *tokens);
void bpe_scratch_free(BpeScratch *scratch);
