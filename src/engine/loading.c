#include "engine/loading.h"

#include "base/memory.h"
#include "engine/snapshots.h"

/* So that a long prefix cannot take all copies from the others. */
enum { MOST_AHEAD = MAX_COPIES / 4 };

/* The lookup has judged once. Only a clear mistake is worth the pages under way. */
static const double MISJUDGEMENT = 2;

/* Negative for one of Loading's places that is in a table. */
static int snapshot_part(const Layout *layout, const Sequence *sequence, int place) {
    return place - sequence->hit_pages * layout->groups;
}

static PageKey key_at(const Layout *layout, const Sequence *sequence, int place) {
    int part = snapshot_part(layout, sequence, place);
    if (part >= 0) return snapshot_key(sequence, sequence->hit_pages, part);
    return sequence_key(sequence, place / layout->groups, place % layout->groups);
}

/* Where the sequence notes the page of a place, or NULL if that is before its window. */
static int *entry_at(const Layout *layout, Sequence *sequence, int place) {
    int part = snapshot_part(layout, sequence, place);
    if (part >= 0) return &sequence->snapshot.pages[part];
    PageTable *table = &sequence->tables[place % layout->groups];
    int index = place / layout->groups;
    return index >= table->first ? &table->pages[index] : NULL;
}

static bool disk_is_too_slow(const Tiers *tiers, const Sequence *sequence) {
    const Layout *layout = tiers->layout;
    const Loading *loading = &sequence->loading;
    int left = MIN(loading->disk_pages, loading->end - loading->arrived);
    if (!left) return false;

    /* With windows or recurrent state, what has arrived is of no use without the rest. */
    int kept = layout->snapshot_pages ? 0 : sequence->published;
    for (int group = 0; group < layout->groups; group++)
        if (sequence->tables[group].first) kept = 0;
    double computing = costs_of_computing(&tiers->costs, kept, sequence->tables[0].end);
    return tiers_disk_is_stalled(tiers) || costs_of_loading(&tiers->costs, TIER_DISK, left) >
                                               MISJUDGEMENT * computing + LOADING_MARGIN_SECONDS;
}

bool loading_check(Cache *cache, Sequence *sequence) {
    const Layout *layout = cache->layout;
    Loading *loading = &sequence->loading;
    for (; loading->arrived < loading->end; loading->arrived++) {
        const int *entry = entry_at(layout, sequence, loading->arrived);
        if (!entry) continue;
        if (*entry == NO_PAGE) break;
        const PageState *state = pages_state(cache->pool, *entry);
        if (state->keyed) continue;
        if (!state->busy) return false;
        break;
    }
    sequence->published = MIN(loading->arrived / layout->groups, sequence->hit_pages);
    if (disk_is_too_slow(&cache->tiers, sequence)) sequence->skips_disk = loading->lost = true;
    return !loading->lost;
}

static bool may_ask(const Tiers *tiers, const Loading *loading, Tier tier) {
    size_t ahead = (size_t)MAX(loading->asked - loading->arrived, 0);
    return tiers_can_load(tiers) && ahead < MOST_AHEAD &&
           (tier == TIER_HOST || ahead * tiers->layout->plan.page_bytes < DISK_WINDOW_BYTES);
}

/* Pages that are loaded leave room in host memory for the next that the device evicts. So a load evicts no
 * more from there than the reserve, however long it is. */
void loading_ask(Cache *cache, Sequence *sequence) {
    const Layout *layout = cache->layout;
    Loading *loading = &sequence->loading;
    saver_make_ready(&cache->saver, 0);
    for (; loading->asked < loading->end; loading->asked++) {
        int *entry = entry_at(layout, sequence, loading->asked);
        if (!entry || *entry != NO_PAGE) continue;
        PageKey key = key_at(layout, sequence, loading->asked);
        Tier tier = tiers_locate(&cache->tiers, key);
        if (tier == TIER_COUNT) {
            loading->lost = true;
            return;
        }
        if (tier == TIER_DEVICE) {
            *entry = cache_hold(cache, key);
        } else {
            if (!may_ask(&cache->tiers, loading, tier) || !pages_ready(cache->pool, 1)) return;
            *entry = pages_take(cache->pool);
            tiers_load(&cache->tiers, tier, key, *entry);
            sequence->loaded_pages[tier]++;
            loading->disk_pages = MAX(loading->disk_pages, tier == TIER_DISK);
        }
        loading->unasked--;
    }
}
