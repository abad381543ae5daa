#include "engine/depth_search.h"

#include "base/memory.h"

/* Less likely drafts are not considered, and drafts must promise this factor over a step without any. */
static const float LEAST_CHANCE = 0.02F;
static const double LEAST_GAIN = 1.01;

/* Sums over the candidates. */
typedef struct {
    double tokens, rows, attention_seconds;
    int drafts, depth;
} Totals;

/* The chance that the device runs the row of the candidate's next draft. */
static double next_row(const StepTime *time, const Candidate *candidate) {
    bool is_certain = !time->skips_missing || candidate->depth < candidate->mtp_drafts;
    return is_certain ? 1 : acceptance_offer_chance(candidate->acceptance);
}

static double added_attention_seconds(const StepTime *time, const Candidate *candidate, double rows) {
    return pass_sequence_seconds(&time->model, candidate->records, candidate->rows + rows) -
           pass_sequence_seconds(&time->model, candidate->records, candidate->rows);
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
    const PassTime *model = &chooser->layout->plan.time.model;
    Totals totals = {.tokens = chooser->count, .rows = chooser->count};
    for (Candidate *candidate = chooser->candidates; candidate < chooser->candidates + chooser->count;
         candidate++) {
        candidate->depth = 0;
        candidate->rows = 1;
        totals.attention_seconds += pass_sequence_seconds(model, candidate->records, 1);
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

double find_depths(const DepthChooser *chooser, double mtp_seconds) {
    Search search = {.chooser = chooser, .mtp_seconds = mtp_seconds};
    try_worthiest_first(&search);
    try_graphs(&search);
    return search.best_rate;
}
