#include "engine/depth.h"

#include "base/memory.h"

/* Less likely drafts are not considered, and drafts must promise this factor over a step without any. */
static const float LEAST_CHANCE = 0.02F;
static const double LEAST_GAIN = 1.01;

/* A sequence that does without the MTP layer has it make one draft now and then, to see if it would be right.
 * The wait doubles with each miss or, if the layer was dropped for its cost rather than its misses, with each
 * probe. There are none while lookup does well. */
enum { LEAST_PROBE_WAIT = 4, PROBE_DOUBLINGS = 4 };
static const float GOOD_CHANCE = 0.6F;

struct Candidate {
    Sequence *sequence;
    const Acceptance *acceptance;
    Chances mtp, lookup;
    int limit;                   /* of its depth */
    double records, mtp_records; /* that its attention reads */

    /* For the choice being tried. */
    int mtp_drafts;
    Chances chances;
    int depth, best_depth;
    double rows;  /* that the device is expected to run */
    double worth; /* of its next draft: tokens for each second that it adds; 0 if it may have no more */
};

/* Sums over the candidates. */
typedef struct {
    double tokens, rows, attention_seconds;
    int drafts, depth;
} Totals;

void depth_init(DepthChooser *chooser, const Layout *layout) {
    *chooser = (DepthChooser){.layout = layout,
                              .candidates = xcalloc(layout->plan.limits.max_slots, sizeof(Candidate))};
}

void depth_free(DepthChooser *chooser) { free(chooser->candidates); }

/* ---- The depths, for given drafts from the MTP layer ---- */

/* The chance that the device runs the row of the candidate's next draft. */
static double next_row(const StepTime *time, const Candidate *candidate) {
    bool is_certain = !time->skips_missing || candidate->depth < candidate->mtp_drafts;
    return is_certain ? 1 : acceptance_offer_chance(candidate->acceptance);
}

static double added_attention_seconds(const StepTime *time, const Candidate *candidate, double rows) {
    return candidate->records * (pass_record_seconds(&time->model, candidate->rows + rows) -
                                 pass_record_seconds(&time->model, candidate->rows));
}

static void set_worth(const StepTime *time, Candidate *candidate, double row_seconds) {
    candidate->worth = 0;
    if (candidate->depth == candidate->limit || candidate->chances.of[candidate->depth] < LEAST_CHANCE)
        return;
    double rows = next_row(time, candidate);
    candidate->worth = candidate->chances.of[candidate->depth] /
                       (rows * row_seconds + added_attention_seconds(time, candidate, rows));
}

static void deepen(const StepTime *time, Candidate *candidate, Totals *totals) {
    double rows = next_row(time, candidate);
    totals->tokens += candidate->chances.of[candidate->depth];
    totals->attention_seconds += added_attention_seconds(time, candidate, rows);
    totals->rows += rows;
    totals->drafts++;
    candidate->rows += rows;
    candidate->depth++;
    totals->depth = MAX(totals->depth, candidate->depth);
}

static Totals reset_depths(const DepthChooser *chooser) {
    double record_seconds = pass_record_seconds(&chooser->layout->plan.time.model, 1);
    Totals totals = {.tokens = chooser->count, .rows = chooser->count};
    for (Candidate *candidate = chooser->candidates; candidate < chooser->candidates + chooser->count;
         candidate++) {
        candidate->depth = 0;
        candidate->rows = 1;
        totals.attention_seconds += candidate->records * record_seconds;
    }
    return totals;
}

typedef struct {
    const DepthChooser *chooser;
    double mtp_seconds; /* that the step spends on drafts for the next */
    double best_rate;   /* in tokens a second */
} Search;

static void keep_if_best(Search *search, Totals totals) {
    const DepthChooser *chooser = search->chooser;
    const StepTime *time = &chooser->layout->plan.time;
    double seconds =
        pass_matrix_seconds(&time->model, totals.rows) + totals.attention_seconds + search->mtp_seconds;
    seconds = step_launched_seconds(time, seconds, chooser->count, totals.drafts, totals.depth);
    double rate = totals.tokens / seconds / (totals.drafts ? LEAST_GAIN : 1);
    if (rate <= search->best_rate) return;
    search->best_rate = rate;
    for (int i = 0; i < chooser->count; i++) chooser->candidates[i].best_depth = chooser->candidates[i].depth;
}

/* Adds drafts in the order of their worth. It goes on past a loss, since later rows share the experts that
 * the first ones have to read. */
static void try_worthiest_first(Search *search) {
    const DepthChooser *chooser = search->chooser;
    const StepTime *time = &chooser->layout->plan.time;
    Candidate *first = chooser->candidates, *end = first + chooser->count;
    Totals totals = reset_depths(chooser);
    keep_if_best(search, totals);
    double row_seconds =
        pass_matrix_seconds(&time->model, totals.rows + 1) - pass_matrix_seconds(&time->model, totals.rows);
    for (Candidate *candidate = first; candidate < end; candidate++) set_worth(time, candidate, row_seconds);
    while (totals.drafts < chooser->spare_rows) {
        Candidate *best = first;
        for (Candidate *candidate = first; candidate < end; candidate++)
            if (candidate->worth > best->worth) best = candidate;
        if (best->worth <= 0) return;
        deepen(time, best, &totals);
        set_worth(time, best, row_seconds);
        keep_if_best(search, totals);
    }
}

/* Equal depths may be faster, for having a graph. */
static void try_graphs(Search *search) {
    const DepthChooser *chooser = search->chooser;
    const StepTime *time = &chooser->layout->plan.time;
    if (chooser->count > time->graph_entries) return;
    Totals totals = reset_depths(chooser);
    while (totals.depth < time->graph_depth && totals.drafts + chooser->count <= chooser->spare_rows) {
        for (int i = 0; i < chooser->count; i++) {
            if (chooser->candidates[i].depth == chooser->candidates[i].limit) return;
            deepen(time, &chooser->candidates[i], &totals);
        }
        keep_if_best(search, totals);
    }
}

/* Sets each candidate's best_depth, and returns the tokens a second that those promise. */
static double find_depths(const DepthChooser *chooser, double mtp_seconds) {
    Search search = {.chooser = chooser, .mtp_seconds = mtp_seconds};
    try_worthiest_first(&search);
    try_graphs(&search);
    return search.best_rate;
}

/* ---- The drafts from the MTP layer ---- */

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

/* ---- A step ---- */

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
void depth_choose(DepthChooser *chooser, const SequenceQueue *running) {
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
    if (!chooser->count) return;

    Candidate *first = chooser->candidates, *end = first + chooser->count;
    double mtp_seconds = layout->has_mtp ? choose_mtp_drafts(chooser) : 0;
    for (Candidate *candidate = first; candidate < end; candidate++)
        assume_mtp_drafts(candidate, candidate->sequence->drafting.mtp_drafts);
    find_depths(chooser, mtp_seconds);
    for (Candidate *candidate = first; candidate < end; candidate++)
        candidate->sequence->rows = 1 + candidate->best_depth;
}
