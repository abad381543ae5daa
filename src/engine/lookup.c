#include "engine/lookup.h"

#include <string.h>

#include "base/memory.h"
#include "engine/snapshots.h"

int lookup_usable_pages(const Layout *layout, const Sequence *sequence) {
    int rows = sequence_owes_prompt_scores(sequence) ? sequence->scored_rows : sequence_row_end(sequence) - 1;
    return MIN(rows / layout->plan.page_tokens, sequence->hash_count);
}

static bool has_snapshot(const Tiers *tiers, const Sequence *sequence, int at, Tier slowest) {
    for (int part = 0; part < tiers->layout->snapshot_pages; part++)
        if (tiers_locate(tiers, snapshot_key(sequence, at, part)) > slowest) return false;
    return true;
}

/* The longest prefix after which the next row finds all that it reads, in every group, down to `slowest`. */
static int longest_hit(const Tiers *tiers, const Sequence *sequence, Tier slowest, Hit *hit) {
    const Layout *layout = tiers->layout;
    int cached_from[MAX_CACHE_GROUPS] = {0};
    int longest = 0;
    for (int count = 1; count <= hit->usable; count++) {
        bool whole = true;
        for (int group = 0; group < layout->groups; group++) {
            if (tiers_locate(tiers, sequence_key(sequence, count - 1, group)) > slowest) {
                if (!layout->windows[group]) return longest;
                cached_from[group] = count;
            }
            if (cached_from[group] > layout_first_page(layout, group, count * layout->plan.page_tokens))
                whole = false;
        }
        if (whole && has_snapshot(tiers, sequence, count, slowest)) longest = count;
        hit->shared = MAX(hit->shared, count);
    }
    return longest;
}

/* Until all usable pages are on the device, after a hit of `pages`. */
static double seconds_after(const Tiers *tiers, const Sequence *sequence, int pages, int usable,
                            int *sources) {
    const Layout *layout = tiers->layout;
    for (int group = 0; group < layout->groups; group++)
        for (int i = layout_first_page(layout, group, pages * layout->plan.page_tokens); i < pages; i++)
            sources[tiers_locate(tiers, sequence_key(sequence, i, group))]++;
    for (int part = 0; pages && part < layout->snapshot_pages; part++)
        sources[tiers_locate(tiers, snapshot_key(sequence, pages, part))]++;
    double seconds = costs_of_computing(&tiers->costs, pages, usable);
    for (Tier tier = TIER_HOST; tier < TIER_COUNT; tier++)
        seconds += costs_of_loading(&tiers->costs, tier, sources[tier]);
    return seconds;
}

static bool may_use(const Tiers *tiers, const Sequence *sequence, Tier tier) {
    if (tier == TIER_DISK && (sequence->skips_disk || tiers_disk_is_stalled(tiers))) return false;
    return layout_tier_pages(tiers->layout, tier) > 0;
}

Hit lookup_hit(const Tiers *tiers, const Sequence *sequence) {
    Hit hit = {.usable = lookup_usable_pages(tiers->layout, sequence)};
    double least_seconds = 0;
    for (Tier tier = TIER_DEVICE; tier < TIER_COUNT; tier++) {
        int above = tier > TIER_DEVICE ? hit.longest[tier - 1] : -1;
        bool looks = above < hit.usable && may_use(tiers, sequence, tier);
        hit.longest[tier] = looks ? longest_hit(tiers, sequence, tier, &hit) : above;
        if (hit.longest[tier] == above) continue;

        int sources[TIER_COUNT] = {0};
        double seconds = seconds_after(tiers, sequence, hit.longest[tier], hit.usable, sources);
        if (tier > TIER_DEVICE && seconds > least_seconds + LOADING_MARGIN_SECONDS) continue;
        least_seconds = seconds;
        hit.pages = hit.longest[tier];
        memcpy(hit.sources, sources, sizeof sources);
    }
    return hit;
}
