/* Appending to a TokenList. Apart from tokenizer.h, which C++ reads too. */
#pragma once

#include "base/memory.h"
#include "text/tokenizer.h"

static inline void token_list_push(TokenList *tokens, int32_t id) {
    if (tokens->count == tokens->capacity) RESERVE(tokens->ids, tokens->capacity, tokens->count + 1);
    tokens->ids[tokens->count++] = id;
}
