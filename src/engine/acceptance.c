#include "engine/acceptance.h"

#include "base/memory.h"

/* What each trial leaves of the earlier ones. Drafts that are made but not verified are few and far between,
 * so each counts for more. */
static const float KEPT_BY_MTP = 1 - 1.0F / 48, KEPT_BY_PROBE = 0.75F;
static const float KEPT_BY_STEP = 1 - 1.0F / 16, KEPT_BY_TOKEN = 1 - 1.0F / 64;
static const float KEPT_BY_RARITY = 1 - 1.0F / 128;
enum { FIRST_TOKENS_SEEN = 128 }; /* of the prompt */

/* A sequence starts as if it had seen a few trials with these results. By the class of the match: up to 1
 * token, then up to 3, 7, 15 and 31, and more. */
static const Tally FIRST_MTP = {.hits = 1.05F, .trials = 1.5F};
static const float FIRST_TRIALS = 3;
static const float FIRST_OFFERS[MATCH_CLASSES] = {0.2F, 0.4F, 0.6F, 0.7F, 0.85F, 0.9F};
static const float FIRST_BEGINS[MATCH_CLASSES] = {0.05F, 0.15F, 0.35F, 0.55F, 0.7F, 0.8F};

/* Later drafts are seldom tried unless they pay, so their estimates always lean towards a guess. That of the
 * MTP layer is a share of the previous draft's. */
static const float GUESS_TRIALS = 4;
static const float MTP_DECLINE = 0.9F;
static const float GUESS_CONTINUES[MATCH_CLASSES] = {0.5F, 0.6F, 0.7F, 0.8F, 0.85F, 0.9F};

static void fade(Tally *tally, float kept) {
    tally->hits *= kept;
    tally->trials *= kept;
}

static void count(Tally *tally, bool hit, float kept) {
    fade(tally, kept);
    tally->hits += (float)hit;
    tally->trials += 1;
}

static float rate(Tally tally) { return tally.hits / tally.trials; }

static float rate_with_guess(Tally tally, float guess) {
    return (tally.hits + GUESS_TRIALS * guess) / (tally.trials + GUESS_TRIALS);
}

void acceptance_see(Acceptance *acceptance, const int32_t *tokens, int token_count, int vocab) {
    for (int cut = 0; cut < HEAD_CUTS; cut++)
        for (int i = 0; i < token_count; i++)
            count(&acceptance->common[cut], tokens[i] < head_tokens(vocab, cut), KEPT_BY_RARITY);
}

Acceptance acceptance_at_first(const int32_t *prompt, int length, int vocab) {
    Acceptance acceptance = {.mtp = {FIRST_MTP}, .length = length};
    for (int i = 0; i < MATCH_CLASSES; i++)
        acceptance.lookup[i] = (LookupTallies){.offers = {FIRST_TRIALS * FIRST_OFFERS[i], FIRST_TRIALS},
                                               .begins = {FIRST_TRIALS * FIRST_BEGINS[i], FIRST_TRIALS}};
    int seen = MIN(length, FIRST_TOKENS_SEEN);
    acceptance_see(&acceptance, prompt + length - seen, seen, vocab);
    return acceptance;
}

void acceptance_expect(Acceptance *acceptance, const Drafts *drafts, int length) {
    acceptance->earlier_match_class = acceptance->match_class;
    acceptance->match_class = MIN(31 - __builtin_clz(drafts->match_length | 1), MATCH_CLASSES - 1);
    acceptance->length = length;
}

static void judge_mtp(Acceptance *acceptance, const int32_t *drafts, const int32_t *tokens, int known,
                      float kept) {
    bool right = true;
    for (int j = 0; j < MOST_CHOSEN_MTP_DRAFTS; j++) {
        if (j < known && right) {
            right = drafts[j] == tokens[j];
            count(&acceptance->mtp[j], right, kept);
        } else {
            fade(&acceptance->mtp[j], kept);
        }
    }
    acceptance->mtp_misses = drafts[0] == tokens[0] ? 0 : acceptance->mtp_misses + 1;
}

static void judge_lookup(LookupTallies *tallies, const int32_t *drafts, const int32_t *tokens, int known) {
    count(&tallies->offers, drafts[0] != NO_DRAFT, KEPT_BY_STEP);
    bool right = drafts[0] == tokens[0];
    count(&tallies->begins, right, KEPT_BY_STEP);
    for (int j = 1; right && j < known && drafts[j] != NO_DRAFT; j++) {
        right = drafts[j] == tokens[j];
        count(&tallies->continues, right, KEPT_BY_TOKEN);
    }
}

void acceptance_judge(Acceptance *acceptance, const Drafts *drafts, int mtp_drafts, int depth,
                      const int32_t *tokens, int known) {
    CHECK(known > 0 && known <= MAX_DRAFTS && mtp_drafts <= known);
    if (mtp_drafts) acceptance->probes = depth ? 0 : acceptance->probes + 1;
    if (mtp_drafts)
        judge_mtp(acceptance, drafts->tokens, tokens, mtp_drafts, depth ? KEPT_BY_MTP : KEPT_BY_PROBE);
    judge_lookup(&acceptance->lookup[acceptance->earlier_match_class], drafts->looked_up, tokens, known);
}

Chances acceptance_of_mtp(const Acceptance *acceptance) {
    float own = rate(acceptance->mtp[0]);
    Chances chances = {{own}};
    for (int j = 1; j < MOST_CHOSEN_MTP_DRAFTS; j++) {
        own = rate_with_guess(acceptance->mtp[j], MTP_DECLINE * own);
        chances.of[j] = chances.of[j - 1] * own;
    }
    return chances;
}

Chances acceptance_of_lookup(const Acceptance *acceptance) {
    const LookupTallies *tallies = &acceptance->lookup[acceptance->match_class];
    float continues = rate_with_guess(tallies->continues, GUESS_CONTINUES[acceptance->match_class]);
    Chances chances = {{rate(tallies->begins)}};
    for (int j = 1; j < MAX_DRAFTS; j++) chances.of[j] = chances.of[j - 1] * continues;
    return chances;
}

float acceptance_offer_chance(const Acceptance *acceptance) {
    return rate(acceptance->lookup[acceptance->match_class].offers);
}

float acceptance_common_chance(const Acceptance *acceptance, int cut) {
    return rate(acceptance->common[cut]);
}

/* Both must be right as far as the MTP layer goes. Text that is easy for one tends to be easy for the other.
 */
Chances chances_joined(const Chances *mtp, int mtp_drafts, const Chances *lookup) {
    if (!mtp_drafts) return *lookup;
    float by_mtp = mtp->of[mtp_drafts - 1], by_lookup = lookup->of[mtp_drafts - 1];
    float share = by_mtp < by_lookup ? by_mtp / by_lookup : 1;
    Chances joined;
    for (int j = 0; j < MAX_DRAFTS; j++) joined.of[j] = j < mtp_drafts ? mtp->of[j] : share * lookup->of[j];
    return joined;
}
