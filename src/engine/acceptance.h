/* How likely one sequence's drafts are to be accepted, going by its earlier ones.
 *
 * A draft need not be verified to count: the token that takes its place shows whether it was right. So the
 * first that a step leaves out is judged too, and lookup is followed even while it is not used. */
#pragma once

#include "backend/step.h"

enum { MOST_CHOSEN_MTP_DRAFTS = 7, MATCH_CLASSES = 6 };

/* Counts in which the past fades. */
typedef struct {
    float hits, trials;
} Tally;

/* Of lookup, after a match of some length. A step's depth is chosen while the step that makes its drafts is
 * in flight, so the match in question is the one before theirs. */
typedef struct {
    Tally offers;    /* it had any draft */
    Tally begins;    /* the first was right */
    Tally continues; /* one was right after a right one */
} LookupTallies;

typedef struct {
    Tally mtp[MOST_CHOSEN_MTP_DRAFTS]; /* each was right, given that those before it were */
    int mtp_misses;                    /* of the first draft, in a row */
    int probes;                        /* entries in a row that left those drafts unverified */
    Tally common[HEAD_CUTS];           /* a token lay within the head's cut */
    LookupTallies lookup[MATCH_CLASSES];
    int match_class, earlier_match_class; /* of the newest drafts, and of those before */
    int length;                           /* of the history that the newest follow */
} Acceptance;

/* [j] is the chance that the first j + 1 drafts of a step are all right. */
typedef struct {
    float of[MAX_DRAFTS];
} Chances;

Acceptance acceptance_at_first(const int32_t *prompt, int length, int vocab);

/* Takes note of how common the sequence's new tokens are. */
void acceptance_see(Acceptance *acceptance, const int32_t *tokens, int token_count, int vocab);

/* Takes note of new drafts, which follow `length` tokens. */
void acceptance_expect(Acceptance *acceptance, const Drafts *drafts, int length);

/* Holds those drafts against the tokens that came in their first `known` places, from an entry of `depth`.
 * The first `mtp_drafts` count for the MTP layer. */
void acceptance_judge(Acceptance *acceptance, const Drafts *drafts, int mtp_drafts, int depth,
                      const int32_t *tokens, int known);

/* These are for the drafts after the newest. */
Chances acceptance_of_mtp(const Acceptance *acceptance);
Chances acceptance_of_lookup(const Acceptance *acceptance);
float acceptance_offer_chance(const Acceptance *acceptance);

/* That a token lies within a cut of the head. Chances of the MTP layer are those with the whole head. */
float acceptance_common_chance(const Acceptance *acceptance, int cut);

/* With so many drafts from the MTP layer, which lookup extends. */
Chances chances_joined(const Chances *mtp, int mtp_drafts, const Chances *lookup);
