/* A mask has a bit for each token, in mask_words(vocab) words. A set bit allows the token. */
#pragma once

#include "backend/backend.h"

static inline bool mask_allows(const uint32_t *mask, int32_t token) {
    return mask[token / 32] >> (token & 31) & 1;
}
static inline void mask_allow(uint32_t *mask, int32_t token) { mask[token / 32] |= 1U << (token & 31); }
static inline void mask_forbid(uint32_t *mask, int32_t token) { mask[token / 32] &= ~(1U << (token & 31)); }

static inline bool mask_is_empty(const uint32_t *mask, int vocab) {
    for (int i = 0; i < mask_words(vocab); i++)
        if (mask[i]) return false;
    return true;
}
