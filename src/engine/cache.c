#include "engine/cache.h"

#include "base/memory.h"
#include "engine/snapshots.h"

static int64_t memory_pages(const Layout *layout) {
    return (int64_t)layout_tier_pages(layout, TIER_DEVICE) + layout_tier_pages(layout, TIER_HOST);
}

static int64_t largest_pages(const Layout *layout) {
    return MAX(memory_pages(layout), layout_tier_pages(layout, TIER_DISK));
}

void cache_init(Cache *cache, const Layout *layout, TierStats *stats) {
    cache->layout = layout;
    Stamp newest = tiers_init(&cache->tiers, layout, stats);
    cache->pool = cache->tiers.pools[TIER_DEVICE];
    saver_init(&cache->saver, &cache->tiers);
    recency_init(&cache->recency, largest_pages(layout), newest);
}

void cache_free(Cache *cache) {
    recency_free(&cache->recency);
    saver_free(&cache->saver);
    tiers_free(&cache->tiers);
}

int cache_hold(Cache *cache, PageKey key) {
    int page = pages_find(cache->pool, key);
    pages_hold(cache->pool, page);
    saver_keep_in_memory(&cache->saver, page);
    return page;
}

/* The disk learns of a use as it begins, since the process may not see its end. Here and below, `index` is a
 * page's place in the history. A snapshot counts as the page after it. */
static void keep_on_disk(Cache *cache, const Sequence *sequence, PageKey key, int index) {
    saver_keep_on_disk(&cache->saver, key, recency_stamp(sequence->on_disk, sequence->attached_at, index));
}

/* What is yet to be loaded gets a new stamp, so that the saves that make room for it do not evict it. */
static void claim(Cache *cache, const Sequence *sequence, PageKey key, int index) {
    PagePool *host = cache->tiers.pools[TIER_HOST];
    Tier tier = tiers_locate(&cache->tiers, key);
    if (tier == TIER_DEVICE) cache_hold(cache, key);
    if (tier == TIER_HOST)
        pages_raise_stamp(host, pages_find(host, key),
                          recency_stamp((Probation){0}, sequence->attached_at, index));
    keep_on_disk(cache, sequence, key, index);
}

/* How many pages the sequence holds or awaits for a snapshot. */
static int parts_of(const Cache *cache, const Snapshot *snapshot) {
    return snapshot->at ? cache->layout->snapshot_pages : 0;
}

static Stamp stamp_of_use(const Cache *cache, const Sequence *sequence, int index) {
    return recency_stamp(sequence->in_memory, cache->recency.now, index);
}

/* A hit falls back on an earlier snapshot if the end of the history is evicted, so that must not go first,
 * though nothing holds it. A dirty page passes its stamp on to host memory by itself. */
static void keep_snapshot_in_memory(Cache *cache, const Sequence *sequence, int at) {
    for (int part = 0; at && part < cache->layout->snapshot_pages; part++)
        for (Tier tier = TIER_DEVICE; tier <= TIER_HOST && layout_tier_pages(cache->layout, tier); tier++) {
            PagePool *pool = cache->tiers.pools[tier];
            int page = pages_find(pool, snapshot_key(sequence, at, part));
            if (page == NO_PAGE) continue;
            pages_raise_stamp(pool, page, stamp_of_use(cache, sequence, at));
            if (pages_state(pool, page)->dirty) break;
        }
}

static void claim_periodic_snapshots(Cache *cache, const Sequence *sequence, int pages) {
    int period = snapshot_period(cache->layout);
    for (int at = period; cache->layout->snapshot_pages && at < pages; at += period) {
        keep_snapshot_in_memory(cache, sequence, at);
        for (int part = 0; part < cache->layout->snapshot_pages; part++)
            keep_on_disk(cache, sequence, snapshot_key(sequence, at, part), at);
    }
}

static void claim_hit(Cache *cache, const Sequence *sequence, int pages) {
    for (int i = 0; i < pages; i++)
        for (int group = 0; group < cache->layout->groups; group++)
            if (i >= sequence->tables[group].first)
                claim(cache, sequence, sequence_key(sequence, i, group), i);
    for (int part = 0; part < parts_of(cache, &sequence->snapshot); part++)
        claim(cache, sequence, snapshot_key(sequence, pages, part), pages);
    claim_periodic_snapshots(cache, sequence, pages);
}

static void judge(Cache *cache, Sequence *sequence, const Hit *hit) {
    const Layout *layout = cache->layout;
    Recency *recency = &cache->recency;
    sequence->shared_pages = hit->shared;
    sequence->stored_pages = hit->longest[TIER_DISK];
    sequence->attached_at = ++recency->now;
    sequence->in_memory = recency_probation(recency, sequence->hashes, hit->usable, hit->longest[TIER_HOST],
                                            memory_pages(layout));
    sequence->on_disk = recency_probation(recency, sequence->hashes, hit->usable, hit->longest[TIER_DISK],
                                          largest_pages(layout));
    for (Tier tier = TIER_HOST; tier < TIER_COUNT; tier++)
        if (hit->longest[tier] > MAX(hit->pages, hit->longest[tier - 1]))
            costs_note_refusal(&cache->tiers.costs, tier);
}

bool cache_attach(Cache *cache, Sequence *sequence, int *spare) {
    const Layout *layout = cache->layout;
    Hit hit = lookup_hit(&cache->tiers, sequence);
    sequence->published = sequence->hit_pages = hit.pages;
    sequence->position = hit.pages * layout->plan.page_tokens;
    sequence->loading = (Loading){.unasked = hit.sources[TIER_HOST] + hit.sources[TIER_DISK],
                                  .disk_pages = hit.sources[TIER_DISK]};

    /* Nothing is held until all fits, so that a refusal leaves the order of eviction alone. */
    int cost = 0;
    for (int group = 0; group < layout->groups; group++) {
        PageTable *table = &sequence->tables[group];
        table->first = table->sent = layout_first_page(layout, group, sequence->position);
        table->end = hit.pages;
        for (int i = table->first; i < hit.pages; i++) {
            table->pages[i] = pages_find(cache->pool, sequence_key(sequence, i, group));
            if (table->pages[i] == NO_PAGE)
                sequence->published = MIN(sequence->published, i);
            else
                cost += !pages_state(cache->pool, table->pages[i])->holders;
        }
    }
    Snapshot *snapshot = &sequence->snapshot;
    snapshot->at = layout->snapshot_pages ? hit.pages : 0;
    snapshot->published = true;
    bool lacks_snapshot = false;
    for (int part = 0; part < parts_of(cache, snapshot); part++) {
        int page = snapshot->pages[part] = pages_find(cache->pool, snapshot_key(sequence, hit.pages, part));
        lacks_snapshot |= page == NO_PAGE;
        cost += page != NO_PAGE && !pages_state(cache->pool, page)->holders;
    }
    cost += cache_promised(cache, sequence);
    if (cost > *spare) return false;
    *spare -= cost;
    sequence->loading.arrived = sequence->loading.asked = sequence->published * layout->groups;
    sequence->loading.end = hit.pages * layout->groups + (lacks_snapshot ? layout->snapshot_pages : 0);
    judge(cache, sequence, &hit);
    claim_hit(cache, sequence, hit.pages);
    return true;
}

/* Tokens are shared out among the tiers as the pages are. A load that failed may have asked for more. */
void cache_count_hit(Cache *cache, const Sequence *sequence) {
    int pages = parts_of(cache, &sequence->snapshot);
    for (int group = 0; group < cache->layout->groups; group++)
        pages += sequence->tables[group].end - sequence->tables[group].first;
    int64_t tokens = sequence->position;
    for (Tier tier = TIER_DISK; tier > TIER_DEVICE && pages; tier--) {
        int loaded = MIN(sequence->loaded_pages[tier], pages);
        int64_t share = tokens * loaded / pages;
        cache->tiers.stats[tier].hit_tokens += share;
        tokens -= share;
        pages -= loaded;
    }
    cache->tiers.stats[TIER_DEVICE].hit_tokens += tokens;
}

int cache_promised(const Cache *cache, const Sequence *sequence) {
    const Layout *layout = cache->layout;
    int end = MIN(sequence_row_end(sequence) + layout->plan.page_tokens, sequence_row_limit(sequence));
    int pages = sequence->loading.unasked + HELD_SNAPSHOTS * layout->snapshot_pages -
                parts_of(cache, &sequence->snapshot) - parts_of(cache, &sequence->next_snapshot);
    for (int group = 0; group < layout->groups; group++) {
        const PageTable *table = &sequence->tables[group];
        pages += layout_peak_pages(layout, group, sequence->position, end) - (table->end - table->first);
    }
    return pages;
}

bool cache_will_supply(const Cache *cache, const Sequence *leader, const Sequence *follower) {
    int next = leader->published;
    return next < leader->hash_count && next < lookup_usable_pages(cache->layout, follower) &&
           prefix_hash_equal(leader->hashes[next], follower->hashes[next]);
}

static int end_page(const Cache *cache, const Sequence *sequence) {
    const Layout *layout = cache->layout;
    int end = sequence->position + sequence->drafts_in_flight + sequence->rows;
    if (layout->has_mtp && end >= sequence_device_length(sequence)) end += layout->drafts - 1;
    return MAX(CEIL_DIV(end, layout->plan.page_tokens), sequence->tables[0].end);
}

int cache_missing(const Cache *cache, const Sequence *sequence) {
    const Layout *layout = cache->layout;
    return layout->groups * (end_page(cache, sequence) - sequence->tables[0].end) +
           (snapshot_due(layout, sequence) ? layout->snapshot_pages : 0);
}

void cache_extend(Cache *cache, Sequence *sequence) {
    int end = end_page(cache, sequence);
    for (int group = 0; group < cache->layout->groups; group++) {
        PageTable *table = &sequence->tables[group];
        while (table->end < end) table->pages[table->end++] = pages_take(cache->pool);
    }
    int due = snapshot_due(cache->layout, sequence);
    if (!due) return;
    sequence->next_snapshot.at = due;
    for (int part = 0; part < cache->layout->snapshot_pages; part++)
        sequence->next_snapshot.pages[part] = pages_take(cache->pool);
}

/* A windowed group's page serves only hits that end within a window of it. They are likely where the prompt
 * ends, give or take its last page, after that, and where it parts from another. */
static bool is_worth_saving(const Layout *layout, const Sequence *sequence, int index, int group) {
    int page_tokens = layout->plan.page_tokens;
    int prompt_end = (sequence->options.prompt_count / page_tokens - 1) * page_tokens;
    int fork = sequence->shared_pages;
    return index >= layout_first_page(layout, group, prompt_end) ||
           (index < fork && index >= layout_first_page(layout, group, fork * page_tokens));
}

static void publish(Cache *cache, const Sequence *sequence, int page, PageKey key, int index) {
    pages_publish(cache->pool, page, key);
    cache->recency.now++;
    if (key.group != SNAPSHOT_GROUP && !is_worth_saving(cache->layout, sequence, index, (int)key.group))
        return;
    saver_keep_in_memory(&cache->saver, page);
    if (index >= sequence->stored_pages && !sequence->skips_disk) tiers_distrust(&cache->tiers, key);
    keep_on_disk(cache, sequence, key, index);
}

static void release(Cache *cache, const Sequence *sequence, int page, int index) {
    if (page == NO_PAGE) return;
    pages_raise_stamp(cache->pool, page, stamp_of_use(cache, sequence, index));
    pages_release(cache->pool, page);
}

static void publish_snapshot(Cache *cache, Sequence *sequence) {
    Snapshot *snapshot = &sequence->snapshot;
    for (int part = 0; !snapshot->published && part < parts_of(cache, snapshot); part++)
        publish(cache, sequence, snapshot->pages[part], snapshot_key(sequence, snapshot->at, part),
                snapshot->at);
    snapshot->published = true;
}

static void release_snapshot(Cache *cache, const Sequence *sequence, Snapshot *snapshot) {
    for (int part = 0; part < parts_of(cache, snapshot); part++)
        release(cache, sequence, snapshot->pages[part], snapshot->at);
    *snapshot = (Snapshot){.pages = snapshot->pages};
}

/* Most snapshots are replaced a page later, and so never enter the prefix cache. */
static void replace_snapshot(Cache *cache, Sequence *sequence) {
    release_snapshot(cache, sequence, &sequence->snapshot);
    Snapshot empty = sequence->snapshot;
    sequence->snapshot = sequence->next_snapshot;
    sequence->next_snapshot = empty;
    if (snapshot_lasts(cache->layout, sequence, sequence->snapshot.at)) publish_snapshot(cache, sequence);
}

static void leave_snapshots(Cache *cache, Sequence *sequence) {
    publish_snapshot(cache, sequence);
    release_snapshot(cache, sequence, &sequence->next_snapshot);
    release_snapshot(cache, sequence, &sequence->snapshot);
    for (int at = 1; cache->layout->snapshot_pages && at <= sequence->published; at++)
        if (snapshot_lasts(cache->layout, sequence, at)) keep_snapshot_in_memory(cache, sequence, at);
}

void cache_settle(Cache *cache, Sequence *sequence) {
    const Layout *layout = cache->layout;
    int whole = MIN(sequence->position / layout->plan.page_tokens, sequence->hash_count);
    for (; sequence->published < whole; sequence->published++)
        for (int group = 0; group < layout->groups; group++)
            if (sequence->published >= sequence->tables[group].first)
                publish(cache, sequence, sequence->tables[group].pages[sequence->published],
                        sequence_key(sequence, sequence->published, group), sequence->published);
    for (int group = 0; group < layout->groups; group++) {
        int first = layout_first_page(layout, group, sequence->position);
        for (PageTable *table = &sequence->tables[group]; table->first < first; table->first++)
            release(cache, sequence, table->pages[table->first], table->first);
    }
    if (snapshot_is_taken(layout, sequence)) replace_snapshot(cache, sequence);
}

void cache_detach(Cache *cache, Sequence *sequence, bool preempted) {
    cache->recency.now++;
    if (preempted) sequence->in_memory = (Probation){0};
    leave_snapshots(cache, sequence);
    for (int i = sequence->tables[0].end - 1; i >= 0; i--)
        for (int group = 0; group < cache->layout->groups; group++)
            if (i >= sequence->tables[group].first)
                release(cache, sequence, sequence->tables[group].pages[i], i);
    recency_note_use(&cache->recency, sequence->hashes, sequence->published);
    sequence->loading = (Loading){0};
    cache->saver.has_news = true;
}

void cache_take_results(Cache *cache, const StepResult *result) {
    tiers_take_results(&cache->tiers, result);
    cache->saver.has_news |= result->copy_count > 0;
}

bool cache_has_work(const Cache *cache) {
    return cache->layout->plan.tiers.host_pages && (cache->tiers.total || cache->saver.has_news);
}

void cache_clear(Cache *cache) {
    saver_drop_backlog(&cache->saver);
    recency_forget_uses(&cache->recency);
    tiers_clear(&cache->tiers);
}
