/* A step's time is bounded through its work rather than its rows, because attention makes late rows dearer.
 * One unit of work is a row at the start of a sequence. */
#include "engine/budget.h"

#include <math.h>

#include "base/memory.h"

/* Prefill work in a step, as a share of max_rows. Beside decoding streams it sets the gap between their
 * tokens; alone, only how soon a newcomer or a cancellation is noticed. */
static const double WORK_BESIDE_STREAMS = 0.75;
static const double WORK_ALONE = 6;

/* Thinner chunks would leave most of a GPU idle and take no less time, so no row counts for more than this.
 */
static const double MAX_ROW_WORK = 8;

typedef struct {
    int rows;
    double work;
} Budget;

static double row_work(const Sequence *sequence) {
    return MIN(1 + (double)sequence->position / BALANCED_CONTEXT, MAX_ROW_WORK);
}

/* Adds rows for up to `share` of what is left, rounded up. */
static void grant(const Layout *layout, Budget *budget, Sequence *sequence, double share) {
    if (budget->rows <= 0 || budget->work <= 0) return;
    int wanted = sequence_rows_left(sequence);
    if (layout->long_prefill_threshold > 0) wanted = MIN(wanted, layout->long_prefill_threshold);
    double affordable = ceil(share * MIN(budget->work / row_work(sequence), budget->rows));
    int rows = MIN(wanted - sequence->rows, (int)affordable);
    sequence->rows += rows;
    budget->rows -= rows;
    budget->work -= rows * row_work(sequence);
}

static int compare_shortest_first(const void *left, const void *right) {
    const Sequence *a = *(Sequence *const *)left;
    const Sequence *b = *(Sequence *const *)right;
    if (a->options.priority != b->options.priority) return a->options.priority < b->options.priority ? -1 : 1;
    int longer_by = sequence_rows_left(a) - sequence_rows_left(b);
    return longer_by ? longer_by : (a->id > b->id) - (a->id < b->id);
}

void budget_share_rows(const Layout *layout, const SequenceQueue *running, Sequence **scratch) {
    int max_rows = layout->plan.limits.max_rows;
    Budget budget = {.rows = max_rows, .work = WORK_ALONE * max_rows};
    Sequence **prefills = scratch;
    int prefill_count = 0;
    for (int i = 0; i < running->count; i++) {
        Sequence *sequence = running->items[i];
        int left = sequence_rows_left(sequence);
        if (left != 1 || !sequence->verifies) sequence->rows = left == 1;
        budget.rows -= sequence->rows;
        if (left > 1) prefills[prefill_count++] = sequence;
        if (left == 1 && sequence->position >= sequence->options.prompt_count)
            budget.work = WORK_BESIDE_STREAMS * max_rows;
    }
    if (!prefill_count) return;
    budget.work = MAX(budget.work, pass_rows_per_stream(&layout->plan.time.model));

    /* Half goes by precedence, so that nothing starves; the rest to those nearest their first token. */
    grant(layout, &budget, prefills[0], 0.5);
    qsort(prefills, prefill_count, sizeof(Sequence *), compare_shortest_first);
    for (int i = 0; i < prefill_count; i++) grant(layout, &budget, prefills[i], 1);
}
