#include "engine/cache.h"

#include "base/memory.h"

/* A hit leaves a row to run, and skips no row whose prompt score is still owed. */
static int usable_pages(const Layout *layout, const Sequence *sequence) {
    int rows = sequence_owes_prompt_scores(sequence) ? sequence->scored_rows : sequence_row_end(sequence) - 1;
    return MIN(rows / layout->plan.page_tokens, sequence->hash_count);
}

/* In pages: the longest prefix after which the next row finds all that it reads, in every group. */
static int longest_hit(const Cache *cache, const Sequence *sequence) {
    const Layout *layout = cache->layout;
    int usable = usable_pages(layout, sequence);
    int cached_from[MAX_CACHE_GROUPS] = {0};
    int hit = 0;
    for (int count = 1; count <= usable; count++) {
        bool whole = true;
        for (int group = 0; group < layout->groups; group++) {
            if (pages_find(cache->pool, sequence->hashes[count - 1], group) == NO_PAGE) {
                if (!layout->windows[group]) return hit;
                cached_from[group] = count;
            }
            if (cached_from[group] > layout_first_page(layout, group, count * layout->plan.page_tokens))
                whole = false;
        }
        if (whole) hit = count;
    }
    return hit;
}

bool cache_attach(Cache *cache, Sequence *sequence, int *spare) {
    const Layout *layout = cache->layout;
    int hit = longest_hit(cache, sequence);
    sequence->published = hit;
    sequence->position = hit * layout->plan.page_tokens;

    /* Nothing is held until all fits, so that a refusal leaves the order of eviction alone. */
    int cost = 0;
    for (int group = 0; group < layout->groups; group++) {
        PageTable *table = &sequence->tables[group];
        table->first = table->sent = layout_first_page(layout, group, sequence->position);
        table->end = hit;
        for (int i = table->first; i < hit; i++) {
            table->pages[i] = pages_find(cache->pool, sequence->hashes[i], group);
            cost += !pages_is_held(cache->pool, table->pages[i]);
        }
    }
    cost += cache_promised(cache, sequence);
    if (cost > *spare) return false;
    *spare -= cost;
    for (int group = 0; group < layout->groups; group++) {
        const PageTable *table = &sequence->tables[group];
        for (int i = table->first; i < table->end; i++) pages_hold(cache->pool, table->pages[i]);
    }
    return true;
}

int cache_promised(const Cache *cache, const Sequence *sequence) {
    const Layout *layout = cache->layout;
    int end = MIN(sequence_row_end(sequence) + layout->plan.page_tokens, sequence_row_limit(sequence));
    int pages = 0;
    for (int group = 0; group < layout->groups; group++) {
        const PageTable *table = &sequence->tables[group];
        pages += layout_peak_pages(layout, group, sequence->position, end) - (table->end - table->first);
    }
    return pages;
}

bool cache_will_supply(const Cache *cache, const Sequence *leader, const Sequence *follower) {
    int next = leader->published;
    return next < leader->hash_count && next < usable_pages(cache->layout, follower) &&
           prefix_hash_equal(leader->hashes[next], follower->hashes[next]);
}

static int end_page(const Cache *cache, const Sequence *sequence) {
    const Layout *layout = cache->layout;
    int end = sequence->position + sequence->drafts_in_flight + sequence->rows;
    if (layout->has_mtp && end >= sequence_device_length(sequence)) end += layout->drafts - 1;
    return MAX(CEIL_DIV(end, layout->plan.page_tokens), sequence->tables[0].end);
}

int cache_missing(const Cache *cache, const Sequence *sequence) {
    return cache->layout->groups * (end_page(cache, sequence) - sequence->tables[0].end);
}

void cache_extend(Cache *cache, Sequence *sequence) {
    int end = end_page(cache, sequence);
    for (int group = 0; group < cache->layout->groups; group++) {
        PageTable *table = &sequence->tables[group];
        while (table->end < end) table->pages[table->end++] = pages_take(cache->pool);
    }
}

void cache_settle(Cache *cache, Sequence *sequence) {
    const Layout *layout = cache->layout;
    int whole = MIN(sequence->position / layout->plan.page_tokens, sequence->hash_count);
    for (int group = 0; group < layout->groups; group++) {
        PageTable *table = &sequence->tables[group];
        for (int i = MAX(sequence->published, table->first); i < whole; i++)
            pages_publish(cache->pool, table->pages[i], sequence->hashes[i], group);
        int first = layout_first_page(layout, group, sequence->position);
        while (table->first < first) pages_release(cache->pool, table->pages[table->first++]);
    }
    sequence->published = whole;
}

void cache_detach(Cache *cache, Sequence *sequence) {
    /* Last pages first, and so evicted first: what stays cached is then still a prefix. */
    for (int i = sequence->tables[0].end - 1; i >= 0; i--)
        for (int group = 0; group < cache->layout->groups; group++)
            if (i >= sequence->tables[group].first)
                pages_release(cache->pool, sequence->tables[group].pages[i]);
}
