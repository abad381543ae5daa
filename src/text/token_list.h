/* Appending to a TokenList. */
#pragma once

#include <string.h>

#include "base/memory.h"
#include "text/tokenizer.h"

static inline void token_list_push(TokenList *tokens, int32_t id) {
    if (tokens->count == tokens->capacity) RESERVE(tokens->ids, tokens->capacity, tokens->count + 1);
    tokens->ids[tokens->count++] = id;
}

static inline void token_list_append(TokenList *tokens, const int32_t *ids, size_t count) {
    if (!count) return;
    RESERVE(tokens->ids, tokens->capacity, tokens->count + count);
    memcpy(tokens->ids + tokens->count, ids, count * sizeof *ids);
    tokens->count += count;
}
