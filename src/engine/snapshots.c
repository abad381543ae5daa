#include "engine/snapshots.h"

#include "base/memory.h"

/* A template may render the start of a reply differently once that is history, as Qwen's does "<think>". */
enum { UNSETTLED_TOKENS = 16 };

PageKey snapshot_key(const Sequence *sequence, int at, int part) {
    PageKey key = sequence_key(sequence, at - 1, SNAPSHOT_GROUP);
    key.hash[0] += (uint64_t)part;
    return key;
}

int snapshot_at_prompt_end(const Layout *layout, const Sequence *sequence) {
    return MAX(sequence->options.prompt_count - UNSETTLED_TOKENS, 0) / layout->plan.page_tokens;
}

/* A fork just past the hit is where the last prompt really ended, and another snapshot would save little. */
int snapshot_at_fork(const Sequence *sequence) {
    return sequence->shared_pages > sequence->hit_pages + 1 ? sequence->shared_pages : 0;
}

bool snapshot_lasts(const Layout *layout, const Sequence *sequence, int at) {
    return at == snapshot_at_prompt_end(layout, sequence) || at == snapshot_at_fork(sequence);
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

static bool is_within(Reach reach, int at) { return at > reach.first && at <= reach.last; }

void snapshot_limit_rows(const Layout *layout, Sequence *sequence) {
    if (!layout->snapshot_pages || sequence->verifies) return;
    Reach reach = reach_of(layout, sequence);
    int end = snapshot_at_prompt_end(layout, sequence), fork = snapshot_at_fork(sequence);
    if (end != fork && is_within(reach, end) && is_within(reach, fork))
        sequence->rows = MIN(end, fork) * layout->plan.page_tokens - sequence->position;
}

int snapshot_due(const Layout *layout, const Sequence *sequence) {
    if (!layout->snapshot_pages || sequence->next_snapshot.at) return 0;
    Reach reach = reach_of(layout, sequence);
    int end = snapshot_at_prompt_end(layout, sequence), fork = snapshot_at_fork(sequence);
    if (is_within(reach, fork)) return fork;
    if (is_within(reach, end)) return end;
    return reach.last > reach.first ? reach.last : 0;
}

/* It must not cover the last token: that may be a stop token which the template spells differently. */
bool snapshot_is_taken(const Layout *layout, const Sequence *sequence) {
    int at = sequence->next_snapshot.at, position = at * layout->plan.page_tokens;
    return at && position <= sequence->position && position < sequence->token_count;
}
