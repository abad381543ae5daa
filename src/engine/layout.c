#include "engine/layout.h"

#include <limits.h>

#include "base/memory.h"

enum { READ_PATIENCE_SECONDS = 10 };

Layout layout_of(const EngineOptions *options) {
    const Limits *limits = &options->plan->limits;
    Layout layout = {
        .plan = *options->plan,
        .vocab = options->program->vocab,
        .groups = options->program->cache_groups,
        .drafts = limits->drafts,
        .has_mtp = limits->drafts && options->program->draft_op_count,
        .snapshot_pages = limits->no_prefix_cache ? 0 : options->plan->snapshot_pages,
        .prefix_cache = !limits->no_prefix_cache,
        .by_priority = options->by_priority,
        .long_prefill_threshold = options->long_prefill_threshold,
        .row_seconds = options->row_seconds,
        .read_patience_seconds = READ_PATIENCE_SECONDS,
    };
    /* A depth that varies keeps lookup's drafts within what a sequence needs anyway. */
    if (layout.has_mtp || !limits->varies_depth) layout.slack = limits_positions(limits) - limits->max_len;
    CHECK(layout.groups > 0 && layout.groups <= MAX_CACHE_GROUPS);
    for (int group = 0; group < layout.groups; group++)
        layout.windows[group] = options->program->windows[group];
    return layout;
}

int layout_tier_pages(const Layout *layout, Tier tier) {
    const TierPlan *tiers = &layout->plan.tiers;
    if (tier == TIER_DEVICE) return layout->plan.page_count;
    return tier == TIER_DISK ? tiers->disk_pages : tiers->keeps_host ? tiers->host_pages : 0;
}

int layout_first_page(const Layout *layout, int group, int position) {
    int window = layout->windows[group];
    return window && position >= window ? (position - window + 1) / layout->plan.page_tokens : 0;
}

int layout_peak_pages(const Layout *layout, int group, int from, int to) {
    int64_t page_tokens = layout->plan.page_tokens;
    int64_t all = CEIL_DIV((int64_t)to + layout->slack, page_tokens) - layout_first_page(layout, group, from);
    if (!layout->windows[group]) return (int)all;

    /* A chunk and its first row's window, at the worst alignment. Steps run in order, so the chunk before
     * it needs no pages of its own. */
    int64_t span = (int64_t)layout->windows[group] - 1 + layout->plan.limits.max_rows + layout->slack;
    return (int)MIN(all, CEIL_DIV(span - 1, page_tokens) + 1);
}

static int64_t pages_for_length(const Layout *layout, int length) {
    int64_t pages = (int64_t)HELD_SNAPSHOTS * layout->snapshot_pages;
    for (int group = 0; group < layout->groups; group++) pages += layout_peak_pages(layout, group, 0, length);
    return pages;
}

int engine_sequence_pages(const Plan *plan, const Program *program) {
    Layout layout = layout_of(&(EngineOptions){.plan = plan, .program = program});
    return (int)pages_for_length(&layout, plan->limits.max_len);
}

Capacity engine_capacity(const Plan *plan, const Program *program) {
    Layout layout = layout_of(&(EngineOptions){.plan = plan, .program = program});
    int fits = 0;
    for (int bit = INT_MAX / 2 + 1; bit > 0; bit /= 2)
        if (pages_for_length(&layout, fits + bit) <= plan->page_count) fits += bit;

    int max_len = plan->limits.max_len;
    int64_t pages = pages_for_length(&layout, max_len);
    CHECK(pages > 0);
    return (Capacity){.tokens = (int64_t)plan->page_count * max_len / pages, .longest = fits};
}
