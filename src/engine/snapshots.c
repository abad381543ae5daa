#include "engine/snapshots.h"

#include "base/memory.h"

/* A template may render the start of a reply differently once that is history, as Qwen's does "<think>". */
enum { UNSETTLED_TOKENS = 16 };

/* A history's periodic snapshots take at most one page for this many of its own. */
enum { PAGES_PER_SNAPSHOT_PAGE = 8 };

PageKey snapshot_key(const Sequence *sequence, int at, int part) {
    PageKey key = sequence_key(sequence, at - 1, SNAPSHOT_GROUP);
    key.hash[0] += (uint64_t)part;
    return key;
}

static int snapshot_at_prompt_end(const Layout *layout, const Sequence *sequence) {
    return MAX(sequence->options.prompt_count - UNSETTLED_TOKENS, 0) / layout->plan.page_tokens;
}

/* A fork just past the hit is where the last prompt really ended, and another snapshot would save little. */
static int snapshot_at_fork(const Sequence *sequence) {
    return sequence->shared_pages > sequence->hit_pages + 1 ? sequence->shared_pages : 0;
}

/* No shorter than a step, so that a prompt keeps its chunks. */
int snapshot_period(const Layout *layout) {
    return MAX(CEIL_DIV(PAGES_PER_SNAPSHOT_PAGE * layout->snapshot_pages, layout->groups),
               CEIL_DIV(layout->plan.limits.max_rows, layout->plan.page_tokens));
}

static int next_lasting(const Layout *layout, const Sequence *sequence, int after) {
    int period = snapshot_period(layout), next = ROUND_UP(after + 1, period);
    int end = snapshot_at_prompt_end(layout, sequence), fork = snapshot_at_fork(sequence);
    if (end > after) next = MIN(next, end);
    return fork > after ? MIN(next, fork) : next;
}

bool snapshot_lasts(const Layout *layout, const Sequence *sequence, int at) {
    return next_lasting(layout, sequence, at - 1) == at;
}

/* The places in (first, last] are those that no entry in flight can reach, and the next one may. */
typedef struct {
    int first, last;
} Reach;

static Reach reach_of(const Layout *layout, const Sequence *sequence) {
    int start = sequence->position + sequence->drafts_in_flight;
    int end = MIN(start + sequence->rows, sequence_row_limit(sequence));
    return (Reach){start / layout->plan.page_tokens, end / layout->plan.page_tokens};
}

void snapshot_limit_rows(const Layout *layout, Sequence *sequence) {
    if (!layout->snapshot_pages || sequence->verifies) return;
    Reach reach = reach_of(layout, sequence);
    int next = next_lasting(layout, sequence, reach.first);
    if (next_lasting(layout, sequence, next) <= reach.last)
        sequence->rows = next * layout->plan.page_tokens - sequence->position;
}

int snapshot_due(const Layout *layout, const Sequence *sequence) {
    if (!layout->snapshot_pages || sequence->next_snapshot.at) return 0;
    Reach reach = reach_of(layout, sequence);
    return reach.last > reach.first ? MIN(next_lasting(layout, sequence, reach.first), reach.last) : 0;
}

/* It must not cover the last token: that may be a stop token which the template spells differently. */
bool snapshot_is_taken(const Layout *layout, const Sequence *sequence) {
    int at = sequence->next_snapshot.at, position = at * layout->plan.page_tokens;
    return at && position <= sequence->position && position < sequence->token_count;
}
