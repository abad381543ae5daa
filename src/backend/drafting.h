/* The rules of drafting that every back end shares. step.h has the whole contract. */
#pragma once

#include "backend/noise.h"
#include "backend/step.h"

typedef struct {
    /* The sizes of match that lookup takes, up to MAX_NGRAM. With a minimum of 0 it always offers drafts, and
     * with one above the maximum never. */
    int ngram_min, ngram_max;
    bool by_length; /* a short match offers fewer drafts, as it seldom goes on for long */

    /* For benchmarks on dummy weights, whose own acceptance means nothing: the row before draft i + 1 yields
     * that draft with the chance forced[i], and otherwise another token. */
    bool forces;
    float forced[MAX_DRAFTS];
} DraftRules;

/* history[0 .. end) ends with the same `length` tokens as the whole history. */
typedef struct {
    int end, length;
    int drafts; /* that it offers */
} Match;

/* In how many tokens, up to `most`, history[0 .. end) and history[0 .. length) end alike. */
PORTABLE int match_length(const int32_t *history, int end, int length, int most) {
    int alike = 0;
    while (alike < most && alike < end && history[end - 1 - alike] == history[length - 1 - alike]) alike++;
    return alike;
}

PORTABLE int match_drafts(const DraftRules *rules, int length, int most) {
    if (length < rules->ngram_min) return 0;
    bool is_short = rules->by_length && length < rules->ngram_max;
    return is_short && 2 * length < most ? 2 * length : most;
}

/* Draft number `index`, from 0. A copy that reaches the end of the history starts again. */
PORTABLE int32_t match_draft(Match match, const int32_t *history, int length, int index) {
    return index < match.drafts ? history[match.end + index % (length - match.end)] : NO_DRAFT;
}

/* The token in place of `sampled`, at the `position` of draft number `index`. */
PORTABLE int32_t forced_token(const DraftRules *rules, int index, uint64_t seed, int position,
                              int32_t sampled, int32_t draft) {
    if (draft == NO_DRAFT) return sampled;
    float luck = (float)(noise_bits(noise_key(seed, position), NO_DRAFT) >> 40) * 0x1p-24F;
    if (luck < rules->forced[index]) return draft;
    return sampled != draft ? sampled : draft ? draft - 1 : 1;
}
