/* How ranks that share the vocabulary sample with top-k, top-p or min-p, without gathering its logits.
 *
 * Those settings keep the tokens above some logit, and the sample is the one of them with the highest score,
 * which is the logit with its noise. So only a *contender* can win: a token whose score beats those of all
 * likelier tokens. The i-th likeliest is one with a chance of at most 1 / i, which makes a dozen at most, on
 * average.
 *
 * 1. The ranks exchange shortlists of their own tokens, from which each finds the row's contenders, and the
 *    least logit that top-k and min-p keep.
 * 2. They exchange the masses of their own tokens above each contender, which settle top-p. */
#pragma once

#include "backend/step.h"

/* More contenders occur once in 10^14 rows. One of them is then lost, but never the likeliest. */
enum { MAX_CONTENDERS = 48, MAX_SHORTLIST_TOP_K = 64 };

/* Whether not even shortlists serve a row. The arguments are those of needs_whole_row. */
PORTABLE bool needs_every_logit(const Sampling *sampling, int top) {
    return top >= 0 || (sampling->temperature > 0 && sampling->top_k > MAX_SHORTLIST_TOP_K);
}

/* These records are all floats, so that a sum with zeros can carry them. Logits are adjusted, and divided by
 * the temperature. */
typedef struct {
    float token, logit, score;
} Contender;

typedef struct {
    float count;                           /* NaN if a raw logit is not finite */
    Contender contenders[MAX_CONTENDERS];  /* from the highest score to the highest logit */
    float top_logits[MAX_SHORTLIST_TOP_K]; /* the top_k largest, and -inf where there are fewer */
} Shortlist;

/* Sums of exp(logit - the row's largest), over tokens that top-k and min-p keep. */
typedef struct {
    float all;
    float above[MAX_CONTENDERS];
} Masses;

/* The sample, from all ranks' masses and the row's own shortlist. */
PORTABLE int shortlist_winner(const Shortlist *list, const Masses *masses, float top_p) {
    int winner = 0;
    while (top_p < 1 && winner + 1 < (int)list->count && !(masses->above[winner] < top_p * masses->all))
        winner++;
    return (int)list->contenders[winner].token;
}
