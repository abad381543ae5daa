/* Tokens that are cut out of a text before BPE sees it. Internal to the tokenizer. */
#pragma once

#include "base/json.h"
#include "text/trie.h"
#include "text/vocabulary.h"

typedef struct {
    int32_t id;
    bool lstrip, rstrip; /* it swallows the white space on that side */
} AddedToken;

typedef struct {
    AddedToken *tokens;
    Trie raw, normalized; /* indices of the tokens sought before and after normalization */
    bool strips;          /* some token swallows white space */
} AddedTokens;

/* Adds `list`, as tokenizer_config_apply leaves it, to the indexed vocabulary. The zeroed `added` is to be
 * freed even after a failure. */
bool added_tokens_read(AddedTokens *added, const json_t *list, bool nfc, Vocabulary *vocabulary,
                       Error *error);
void added_tokens_free(AddedTokens *added);

/* The leftmost, then longest, token of one of the two tries at or after `from`, which covers [*start, *end).
 * Without one, it returns NO_TOKEN and both are `size`. `guard` may be NULL. */
int32_t added_tokens_next(const AddedTokens *added, const Trie *trie, const TokenGuard *guard,
                          const char *text, size_t size, size_t from, size_t *start, size_t *end);

int32_t added_tokens_find(const AddedTokens *added, const char *content); /* or NO_TOKEN */
