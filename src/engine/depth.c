#include "engine/depth.h"

#include "base/memory.h"

/* A sequence that does without the MTP layer has it make one draft now and then, to see if it would be right.
 * The wait doubles with each miss or, if the layer was dropped for its cost rather than its misses, with each
 * probe. There are none while lookup does well. */
enum { LEAST_PROBE_WAIT = 4, PROBE_DOUBLINGS = 4 };
static const float GOOD_CHANCE = 0.6F;

void depth_init(DepthChooser *chooser, const Layout *layout) {
    *chooser = (DepthChooser){.layout = layout,
                              .candidates = xcalloc(layout->plan.limits.max_slots, sizeof(Candidate))};
}

void depth_free(DepthChooser *chooser) { free(chooser->candidates); }

static void assume_mtp_drafts(Candidate *candidate, int count) {
    candidate->mtp_drafts = count;
    candidate->chances = chances_joined(&candidate->mtp, count, &candidate->lookup);
}

static float expected_drafts(const Chances *chances, int depth) {
    float sum = 0;
    for (int j = 0; j < depth; j++) sum += chances->of[j];
    return sum;
}

/* Drafts from the MTP layer displace those of lookup where the two differ, so not every sequence wants them.
 */
static int wanted_mtp_drafts(const Candidate *candidate, int offered) {
    Chances joined = chances_joined(&candidate->mtp, offered, &candidate->lookup);
    bool gains =
        expected_drafts(&joined, candidate->limit) > expected_drafts(&candidate->lookup, candidate->limit);
    return gains ? offered : 0;
}

/* The number that would be best if every step were like this one. The layer runs for all sequences at once.
 */
static int find_mtp_drafts(const DepthChooser *chooser, double draft_seconds) {
    int best = 0;
    double best_rate = 0, previous_rate = 0;
    for (int offered = 0; offered <= MIN(MOST_CHOSEN_MTP_DRAFTS, chooser->layout->drafts); offered++) {
        for (int i = 0; i < chooser->count; i++)
            assume_mtp_drafts(&chooser->candidates[i], wanted_mtp_drafts(&chooser->candidates[i], offered));
        double rate = find_depths(chooser, offered * draft_seconds);
        if (rate > best_rate) {
            best = offered;
            best_rate = rate;
        }
        if (offered > 1 && rate <= previous_rate) break;
        previous_rate = rate;
    }
    return best;
}

/* The share of its wait for a probe that has passed. */
static float probe_progress(const Candidate *candidate) {
    if (candidate->lookup.of[0] >= GOOD_CHANCE) return 0;
    const Acceptance *acceptance = candidate->acceptance;
    int doublings = candidate->mtp.of[0] >= GOOD_CHANCE ? acceptance->probes : acceptance->mtp_misses;
    doublings = MIN(doublings, PROBE_DOUBLINGS);
    return (float)candidate->sequence->drafting.entries_without_mtp / (float)(LEAST_PROBE_WAIT << doublings);
}

/* Returns the seconds that it takes. Once the layer runs, it also serves those whose probe is nearly due. */
static double choose_mtp_drafts(const DepthChooser *chooser) {
    Candidate *first = chooser->candidates, *end = first + chooser->count;
    double records = 0;
    bool is_due = false;
    for (const Candidate *candidate = first; candidate < end; candidate++) {
        records += candidate->mtp_records;
        is_due |= probe_progress(candidate) >= 1;
    }
    double draft_seconds = pass_seconds(&chooser->layout->plan.time.mtp, chooser->count, records);
    int offered = find_mtp_drafts(chooser, draft_seconds);
    for (Candidate *candidate = first; candidate < end; candidate++) {
        bool probes = (is_due || offered) && probe_progress(candidate) >= 0.5F;
        candidate->sequence->drafting.next_mtp_drafts = MAX(wanted_mtp_drafts(candidate, offered), probes);
    }
    return offered * draft_seconds;
}

/* The tokens that the next step would lose to a cut of the head, if it is as deep as this one. */
static double lost_to_cut(const Candidate *candidate, int cut) {
    int mtp_drafts = candidate->sequence->drafting.next_mtp_drafts;
    Chances chances = chances_joined(&candidate->mtp, mtp_drafts, &candidate->lookup);
    double lost = 0, all_common = 1;
    for (int j = 0; j < MAX(mtp_drafts, candidate->best_depth); j++) {
        if (j < mtp_drafts) all_common *= acceptance_common_chance(candidate->acceptance, cut);
        lost += chances.of[j] * (1 - all_common);
    }
    return lost;
}

/* `rate` is the tokens that a second is worth. Forced drafts would only confirm whatever cut they were made
 * with. */
static int choose_head_cut(const DepthChooser *chooser, double rate) {
    const Plan *plan = &chooser->layout->plan;
    int best = 0;
    double best_gain = 0;
    for (int cut = 1; cut < HEAD_CUTS && !plan->limits.draft_rules.forces; cut++) {
        int passes = 0;
        double lost = 0;
        for (int i = 0; i < chooser->count; i++) {
            passes = MAX(passes, chooser->candidates[i].sequence->drafting.next_mtp_drafts);
            lost += lost_to_cut(&chooser->candidates[i], cut);
        }
        double gain = rate * passes * step_cut_seconds(&plan->time, chooser->count, cut) - lost;
        if (gain <= best_gain) continue;
        best = cut;
        best_gain = gain;
    }
    return best;
}

/* A constraint works out its masks ahead of the choice, one for each draft that may be verified. */
int depth_limit(const Layout *layout, const Sequence *sequence) {
    if (!layout->plan.limits.varies_depth || !sequence->options.constraint) return layout->drafts;
    return MIN(2 * sequence->drafting.depth + 3, layout->drafts);
}

/* No deeper than the reply can be long. And even if the previous entry accepts all its drafts, this one and a
 * plain one after it stay within max_len, and the two need no more pages than a chunk of a prompt. */
static int useful_depth(const Layout *layout, const Sequence *sequence, int known_length) {
    const Limits *limits = &layout->plan.limits;
    int to_end = sequence_row_limit(sequence) - known_length - 1;
    int room = MIN(limits->max_len - known_length - 2, limits->max_rows - 1) - sequence->drafting.depth;
    return MAX(0, MIN(depth_limit(layout, sequence), MIN(to_end, room)));
}

/* Usually the sequence's newest entry is still in flight. If the clock has let its result come first, that is
 * left out of account. */
static Candidate candidate_of(const Layout *layout, Sequence *sequence) {
    const SequenceDrafts *drafting = &sequence->drafting;
    const Acceptance *acceptance = sequence->samples_in_flight ? &drafting->latest : &drafting->earlier;
    return (Candidate){.sequence = sequence,
                       .acceptance = acceptance,
                       .mtp = acceptance_of_mtp(acceptance),
                       .lookup = acceptance_of_lookup(acceptance),
                       .limit = useful_depth(layout, sequence, acceptance->length),
                       .records = pass_records(&layout->plan.time.model, acceptance->length),
                       .mtp_records = pass_records(&layout->plan.time.mtp, acceptance->length)};
}

/* Prompts in the same step are left out of account: the time that drafts add is taken from them too. With a
 * depth that varies, a prompt's last chunk makes no draft with the MTP layer, and so need not attend there.
 */
int depth_choose(DepthChooser *chooser, const SequenceQueue *running) {
    const Layout *layout = chooser->layout;
    bool varies = layout->plan.limits.varies_depth;
    chooser->count = 0;
    chooser->spare_rows = limits_decode_rows(&layout->plan.limits) - running->count;
    for (int i = 0; i < running->count; i++) {
        Sequence *sequence = running->items[i];
        sequence->drafting.next_mtp_drafts = layout->has_mtp && !varies ? layout->drafts : 0;
        if (!sequence->verifies || sequence_rows_left(sequence) != 1) continue;
        sequence->rows = 1 + layout->drafts;
        if (varies) chooser->candidates[chooser->count++] = candidate_of(layout, sequence);
    }
    if (!chooser->count) return 0;

    Candidate *first = chooser->candidates, *end = first + chooser->count;
    double mtp_seconds = layout->has_mtp ? choose_mtp_drafts(chooser) : 0;
    for (Candidate *candidate = first; candidate < end; candidate++)
        assume_mtp_drafts(candidate, candidate->sequence->drafting.mtp_drafts);
    double rate = find_depths(chooser, mtp_seconds);
    for (Candidate *candidate = first; candidate < end; candidate++)
        candidate->sequence->rows = 1 + candidate->best_depth;
    return mtp_seconds > 0 ? choose_head_cut(chooser, rate) : 0;
}
