#include "engine/masks.h"

#include <string.h>

#include "backend/mask_bits.h"

/* False if the constraint and min_tokens leave nothing to sample. */
static bool fill_mask(const Sequence *sequence, int depth, int vocab, uint32_t *mask) {
    const SequenceOptions *options = &sequence->options;
    int words = mask_words(vocab);
    memset(mask, 0, words * sizeof *mask);
    options->constraint->fill_mask(options->constraint, depth, mask);
    if (vocab % 32) mask[words - 1] &= (1U << (vocab % 32)) - 1;
    if (sequence->token_count + depth < options->prompt_count + options->min_tokens)
        for (int i = 0; i < options->stop_count; i++) mask_forbid(mask, options->stop_tokens[i]);
    return !mask_is_empty(mask, vocab);
}

int masks_fill(const Sequence *sequence, int rows, int vocab, uint32_t *masks) {
    for (int depth = 0;; depth++) {
        uint32_t *mask = masks + (size_t)depth * mask_words(vocab);
        if (!fill_mask(sequence, depth, vocab, mask)) return depth;
        if (depth + 1 == rows || depth == sequence->drafting.count) return depth + 1;
        if (!mask_allows(mask, sequence->drafting.drafts.tokens[depth])) return depth + 1;
    }
}
