/* Keeps the tokens of recent texts, since an agent sends its whole conversation again with every turn. The
 * unit is a segment: the text between two added tokens, which is always encoded on its own. The least
 * recently used segments go first. A cache serves one tokenizer, and any number of threads at once. */
#pragma once

#include "text/tokenizer.h"

TokenCache *token_cache_open(size_t most_bytes);
void token_cache_close(TokenCache *cache); /* takes NULL */
size_t token_cache_bytes(TokenCache *cache);

/* Stands for a salt and the segments of a text so far. A segment is found only under the key that it was
 * added with. So, as with the KV cache, a hit tells something only to one who knows the salt and what came
 * before. */
typedef struct {
    uint64_t low, high;
} SegmentKey;

SegmentKey token_cache_first_key(const TokenCache *cache, const char *salt);
SegmentKey token_cache_next_key(const TokenCache *cache, SegmentKey before, const char *text, size_t size);

/* Appends the segment's tokens if it has them. It compares the text too, so no hash can make them wrong. */
bool token_cache_find(TokenCache *cache, SegmentKey key, const char *text, size_t size, TokenList *tokens);
void token_cache_add(TokenCache *cache, SegmentKey key, const char *text, size_t size, const int32_t *ids,
                     size_t count);
