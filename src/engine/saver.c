#include "engine/saver.h"

#include "base/memory.h"

/* A save takes two steps to be seen as done, and the reserve must not run out meanwhile. */
enum { RESERVE_STEPS = 4 };

void saver_init(Saver *saver, Tiers *tiers) {
    const Layout *layout = tiers->layout;
    const Plan *plan = &layout->plan;
    int step_pages =
        layout->groups * CEIL_DIV(plan->limits.max_rows, plan->page_tokens) + layout->snapshot_pages;
    *saver = (Saver){.tiers = tiers,
                     .reserve = MAX(MIN(RESERVE_STEPS * step_pages, plan->tiers.host_pages / 4), 1)};
    if (!plan->tiers.disk_pages) return;
    saver->capacity = 2 * (plan->page_count + plan->tiers.host_pages);
    saver->backlog = xcalloc(saver->capacity, sizeof *saver->backlog);
}

void saver_free(Saver *saver) { free(saver->backlog); }

void saver_keep_in_memory(Saver *saver, int page) {
    Tiers *tiers = saver->tiers;
    tiers_mark_in_use(tiers, page);
    const PageState *state = pages_state(tiers->pools[TIER_DEVICE], page);
    if (!state->dirty || state->busy || !tiers_can_save(tiers) ||
        pages_find(tiers->pools[TIER_HOST], state->key) != NO_PAGE)
        return;
    int empty = tiers_victim(tiers, TIER_HOST, 0);
    if (empty != NO_PAGE) tiers_save(tiers, page, empty, SPARE, 0);
}

/* If the disk falls far behind, new stamps give way first. What is left out gets another chance at its next
 * use. */
void saver_keep_on_disk(Saver *saver, PageKey key, Stamp stamp) {
    if (!saver->capacity) return;
    PagePool *disk = saver->tiers->pools[TIER_DISK];
    int page = pages_find(disk, key);
    if (page != NO_PAGE) pages_raise_stamp(disk, page, stamp);
    if (saver->count < (page == NO_PAGE ? saver->capacity : saver->capacity / 2))
        saver->backlog[(saver->first + saver->count++) % saver->capacity] = (StoredPage){key, stamp};
}

/* A slow disk must leave most of a host tier to its own work. */
static bool has_room_to_write(const Tiers *tiers) {
    const Plan *plan = &tiers->layout->plan;
    size_t writes = (size_t)tiers->under_way[COPY_WRITE] + (size_t)tiers->staged;
    size_t host_pages = (size_t)plan->tiers.host_pages / (plan->tiers.keeps_host ? 2 : 1);
    return !writes || (writes < host_pages && writes * plan->page_bytes < DISK_WINDOW_BYTES);
}

/* False if it has to wait for a copy. */
static bool send_to_disk(Tiers *tiers, StoredPage wanted) {
    if (!tiers_can_save(tiers)) return false;
    int disk_page = pages_find(tiers->pools[TIER_DISK], wanted.key);
    if (disk_page != NO_PAGE) {
        pages_raise_stamp(tiers->pools[TIER_DISK], disk_page, wanted.stamp);
        tiers_store_stamp(tiers, disk_page);
        return true;
    }
    if (!has_room_to_write(tiers)) return false;
    if (tiers_victim(tiers, TIER_DISK, wanted.stamp) == NO_PAGE) return true;
    int host_page = pages_find(tiers->pools[TIER_HOST], wanted.key);
    if (host_page != NO_PAGE) {
        if (pages_state(tiers->pools[TIER_HOST], host_page)->busy) return false;
        tiers_write(tiers, host_page, wanted.stamp);
        return true;
    }
    int page = pages_find(tiers->pools[TIER_DEVICE], wanted.key);
    if (page == NO_PAGE) return true;
    int victim = tiers_victim(tiers, TIER_HOST, UINT64_MAX);
    if (victim == NO_PAGE) return !tiers->total;
    tiers_save(tiers, page, victim, SPARE, wanted.stamp);
    return true;
}

/* Saves the dirty page, finds it saved, or gives it up. False if that must wait. Unless it is `urgent`, it
 * evicts nothing that host memory alone has. */
static bool clean(Tiers *tiers, int page, bool urgent) {
    PagePool *host = tiers->pools[TIER_HOST];
    const PageState *state = pages_state(tiers->pools[TIER_DEVICE], page);
    int twin = pages_find(host, state->key);
    if (twin != NO_PAGE) {
        pages_raise_stamp(host, twin, state->stamp);
        return true;
    }
    int victim = tiers_victim(tiers, TIER_HOST, UINT64_MAX);
    if (victim == NO_PAGE) return urgent && !tiers->under_way[COPY_SAVE] && !tiers->under_way[COPY_LOAD];
    Stamp lowest = pages_state(host, victim)->stamp;
    if (lowest >= state->stamp) return true;
    if ((lowest > SPARE && !urgent) || !tiers_can_save(tiers)) return false;
    tiers_save(tiers, page, victim, state->stamp, 0);
    return true;
}

/* Each load will leave a spare page in host memory, which is enough to refill the reserve by one. */
static void clean_pages(const Saver *saver, int wanted) {
    Tiers *tiers = saver->tiers;
    int needed = MAX(wanted, saver->reserve - tiers->under_way[COPY_LOAD]);
    PagePool *device = tiers->pools[TIER_DEVICE];
    for (int page; (page = pages_first_dirty(device)) != NO_PAGE;) {
        if (!clean(tiers, page, pages_reusable(device) < needed)) return;
        pages_set_dirty(device, page, false);
    }
}

void saver_advance(Saver *saver) {
    saver->has_news = false;
    while (saver->count && send_to_disk(saver->tiers, saver->backlog[saver->first])) {
        saver->first = (saver->first + 1) % saver->capacity;
        saver->count--;
    }
    clean_pages(saver, 0);
}

int saver_make_ready(Saver *saver, int wanted) {
    clean_pages(saver, wanted);
    return pages_ready(saver->tiers->pools[TIER_DEVICE], wanted);
}

bool saver_owes_disk(const Saver *saver) {
    const Tiers *tiers = saver->tiers;
    return saver->count || tiers->staged || tiers->under_way[COPY_WRITE] || tiers->under_way[COPY_STAMP] ||
           tiers->under_way[COPY_CLEAR];
}

void saver_drop_backlog(Saver *saver) { saver->count = 0; }
