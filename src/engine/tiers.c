#include "engine/tiers.h"

#include <string.h>

#include "base/clock.h"
#include "base/memory.h"

enum { PAUSE_SECONDS = 10 };

/* Results come only with steps, and on a CPU one step can outlast any patience. */
enum { STALLED_STEPS = 8 };

typedef struct {
    Stamp stamp;
    int page;
} Stamped;

static int compare_stamps(const void *left, const void *right) {
    const Stamped *a = left, *b = right;
    return (a->stamp > b->stamp) - (a->stamp < b->stamp);
}

static Stamp restore_disk(Tiers *tiers) {
    const TierPlan *plan = &tiers->layout->plan.tiers;
    PagePool *disk = tiers->pools[TIER_DISK];
    Stamped *order = xcalloc(plan->disk_pages + 1, sizeof *order);
    int count = 0;
    for (int page = 0; page < plan->disk_pages; page++) {
        if (!plan->stored[page].stamp) continue;
        order[count++] = (Stamped){plan->stored[page].stamp, page};
        tiers->growth[TIER_DISK].pages = page + 1;
    }
    qsort(order, count, sizeof *order, compare_stamps);
    for (const Stamped *at = order; at < order + count; at++) {
        pages_reuse(disk, at->page);
        pages_publish(disk, at->page, plan->stored[at->page].key);
        pages_set_stamp(disk, at->page, at->stamp);
        pages_release(disk, at->page);
    }
    Stamp newest = count ? order[count - 1].stamp : 0;
    free(order);
    return newest;
}

Stamp tiers_init(Tiers *tiers, const Layout *layout, TierStats *stats) {
    const Plan *plan = &layout->plan;
    *tiers = (Tiers){.layout = layout,
                     .pools = {[TIER_DEVICE] = pages_open(plan->page_count),
                               [TIER_HOST] = pages_open(plan->tiers.host_pages),
                               [TIER_DISK] = pages_open(plan->tiers.disk_pages)},
                     .costs.layout = layout,
                     .stats = stats};
    if (!plan->tiers.host_pages) return 0;
    tiers->tickets = xcalloc(MAX_COPIES, sizeof(Ticket));
    tiers->outbox = xcalloc(MAX_COPIES, sizeof(Copy));
    tiers->free_ids = xcalloc(MAX_COPIES, sizeof(int));
    for (int i = 0; i < MAX_COPIES; i++) tiers->free_ids[i] = MAX_COPIES - 1 - i;
    return restore_disk(tiers);
}

void tiers_free(Tiers *tiers) {
    for (int tier = 0; tier < TIER_COUNT; tier++) pages_close(tiers->pools[tier]);
    free(tiers->tickets);
    free(tiers->outbox);
    free(tiers->free_ids);
}

Tier tiers_locate(const Tiers *tiers, PageKey key) {
    if (pages_find(tiers->pools[TIER_DEVICE], key) != NO_PAGE) return TIER_DEVICE;
    for (Tier tier = TIER_HOST; tier < TIER_COUNT; tier++) {
        int page = layout_tier_pages(tiers->layout, tier) ? pages_find(tiers->pools[tier], key) : NO_PAGE;
        if (page != NO_PAGE && !pages_state(tiers->pools[tier], page)->busy) return tier;
    }
    return TIER_COUNT;
}

bool tiers_disk_is_stalled(const Tiers *tiers) {
    return tiers->under_way[COPY_READ] && tiers->steps_since_read > STALLED_STEPS &&
           clock_seconds() - tiers->read_at > tiers->layout->read_patience_seconds;
}

/* One id is always left for clearing. */
bool tiers_can_load(const Tiers *tiers) { return tiers->total < MAX_COPIES - 1; }
bool tiers_can_save(const Tiers *tiers) {
    int loads = tiers->under_way[COPY_LOAD] + tiers->under_way[COPY_READ];
    return tiers_can_load(tiers) && tiers->total - loads < MAX_COPIES / 2;
}

int tiers_victim(const Tiers *tiers, Tier tier, Stamp bar) {
    const PagePool *pool = tiers->pools[tier];
    const Growth *growth = &tiers->growth[tier];
    int page = pages_first_empty(pool);
    if (page != NO_PAGE && (page < growth->pages || clock_seconds() >= growth->paused_until)) return page;
    page = pages_first_clean(pool);
    return page != NO_PAGE && pages_state(pool, page)->stamp < bar ? page : NO_PAGE;
}

static Ticket *start(Tiers *tiers, Copy copy) {
    CHECK(tiers->total < MAX_COPIES);
    copy.id = tiers->free_ids[MAX_COPIES - ++tiers->total];
    tiers->under_way[copy.kind]++;
    tiers->outbox[tiers->outbox_count++] = copy;
    tiers->tickets[copy.id] = (Ticket){.copy = copy};
    return &tiers->tickets[copy.id];
}

static void note_reading(Tiers *tiers) {
    tiers->read_at = clock_seconds();
    tiers->steps_since_read = 0;
}

void tiers_load(Tiers *tiers, Tier from, PageKey key, int page) {
    int source = pages_find(tiers->pools[from], key);
    pages_hold(tiers->pools[from], source);
    pages_set_busy(tiers->pools[TIER_DEVICE], page, true);
    if (from == TIER_HOST) {
        start(tiers, (Copy){.key = key, .kind = COPY_LOAD, .page = page, .host_page = source});
        return;
    }
    if (!tiers->under_way[COPY_READ]) note_reading(tiers);
    start(tiers, (Copy){.key = key, .kind = COPY_READ, .page = page, .disk_page = source});
}

/* The page has its key at once, so that nothing is saved twice. */
static void begin_filling(PagePool *pool, int page, PageKey key, Stamp stamp) {
    pages_reuse(pool, page);
    pages_publish(pool, page, key);
    pages_set_stamp(pool, page, stamp);
    pages_set_busy(pool, page, true);
}

void tiers_save(Tiers *tiers, int page, int victim, Stamp stamp, Stamp disk_stamp) {
    PagePool *device = tiers->pools[TIER_DEVICE];
    PageKey key = pages_state(device, page)->key;
    CHECK(!pages_state(device, page)->busy);
    pages_set_busy(device, page, true);
    begin_filling(tiers->pools[TIER_HOST], victim, key, stamp);
    Copy save = {.key = key, .stamp = disk_stamp, .kind = COPY_SAVE, .page = page, .host_page = victim};
    start(tiers, save)->then_write = disk_stamp > 0;
    tiers->staged += disk_stamp > 0;
}

void tiers_write(Tiers *tiers, int host_page, Stamp stamp) {
    PageKey key = pages_state(tiers->pools[TIER_HOST], host_page)->key;
    int victim = tiers_victim(tiers, TIER_DISK, stamp);
    if (victim == NO_PAGE || pages_find(tiers->pools[TIER_DISK], key) != NO_PAGE) return;
    pages_hold(tiers->pools[TIER_HOST], host_page);
    begin_filling(tiers->pools[TIER_DISK], victim, key, stamp);
    start(
        tiers,
        (Copy){.key = key, .stamp = stamp, .kind = COPY_WRITE, .host_page = host_page, .disk_page = victim});
}

void tiers_distrust(Tiers *tiers, PageKey key) {
    PagePool *disk = tiers->pools[TIER_DISK];
    int page = pages_find(disk, key);
    if (page != NO_PAGE && !pages_state(disk, page)->busy) pages_forget(disk, page);
}

void tiers_store_stamp(Tiers *tiers, int disk_page) {
    Stamp stamp = pages_state(tiers->pools[TIER_DISK], disk_page)->stamp;
    start(tiers, (Copy){.stamp = stamp, .kind = COPY_STAMP, .disk_page = disk_page});
}

void tiers_mark_in_use(Tiers *tiers, int page) {
    if (!layout_tier_pages(tiers->layout, TIER_HOST)) return;
    PagePool *device = tiers->pools[TIER_DEVICE], *host = tiers->pools[TIER_HOST];
    pages_set_dirty(device, page, true);
    int twin = pages_find(host, pages_state(device, page)->key);
    if (twin != NO_PAGE) pages_set_stamp(host, twin, SPARE);
}

void tiers_clear(Tiers *tiers) {
    for (int tier = 0; tier < TIER_COUNT; tier++) pages_forget_all(tiers->pools[tier]);
    tiers->growth[TIER_DISK] = (Growth){0};
    tiers->clear_failed = false;
    if (tiers->layout->plan.tiers.disk_pages) start(tiers, (Copy){.kind = COPY_CLEAR});
}

int tiers_send(Tiers *tiers, Copy *copies) {
    int count = tiers->outbox_count;
    if (count) memcpy(copies, tiers->outbox, count * sizeof *copies);
    tiers->outbox_count = 0;
    return count;
}

/* A busy page cannot be taken again, so if it is held, its sequence still waits for it. */
static void finish_load(Tiers *tiers, const Copy *copy, const CopyResult *result) {
    Tier from = copy->kind == COPY_LOAD ? TIER_HOST : TIER_DISK;
    int source = from == TIER_HOST ? copy->host_page : copy->disk_page;
    PagePool *device = tiers->pools[TIER_DEVICE];
    if (from == TIER_DISK) note_reading(tiers);
    pages_set_busy(device, copy->page, false);
    if (!result->succeeded) {
        tiers->stats[from].failed_loads++;
        pages_forget(tiers->pools[from], source);
    } else {
        tiers->stats[from].loaded_pages++;
        costs_note_load(&tiers->costs, from, result->seconds);
    }
    if (result->succeeded && pages_state(device, copy->page)->holders) {
        pages_publish(device, copy->page, copy->key);
        tiers_mark_in_use(tiers, copy->page);
    }
    pages_release(tiers->pools[from], source);
}

static void finish_filling(Tiers *tiers, Tier tier, int page, bool succeeded) {
    Growth *growth = &tiers->growth[tier];
    if (succeeded) {
        tiers->stats[tier].saved_pages++;
        growth->pages = MAX(growth->pages, page + 1);
    } else {
        tiers->stats[tier].failed_saves++;
        growth->paused_until = clock_seconds() + PAUSE_SECONDS;
        pages_forget(tiers->pools[tier], page);
    }
    pages_set_busy(tiers->pools[tier], page, false);
    pages_release(tiers->pools[tier], page);
}

static void finish(Tiers *tiers, Ticket ticket, const CopyResult *result) {
    const Copy *copy = &ticket.copy;
    switch (copy->kind) {
    case COPY_LOAD:
    case COPY_READ: finish_load(tiers, copy, result); break;
    case COPY_SAVE:
        pages_set_busy(tiers->pools[TIER_DEVICE], copy->page, false);
        finish_filling(tiers, TIER_HOST, copy->host_page, result->succeeded);
        tiers->staged -= ticket.then_write;
        if (ticket.then_write && pages_state(tiers->pools[TIER_HOST], copy->host_page)->keyed)
            tiers_write(tiers, copy->host_page, copy->stamp);
        break;
    case COPY_WRITE:
        pages_release(tiers->pools[TIER_HOST], copy->host_page);
        finish_filling(tiers, TIER_DISK, copy->disk_page, result->succeeded);
        break;
    case COPY_CLEAR: tiers->clear_failed = !result->succeeded; break;
    default: break;
    }
}

void tiers_take_results(Tiers *tiers, const StepResult *result) {
    if (tiers->under_way[COPY_READ]) tiers->steps_since_read++;
    for (const CopyResult *done = result->copies; done && done < result->copies + result->copy_count;
         done++) {
        Ticket ticket = tiers->tickets[done->id];
        CHECK(tiers->under_way[ticket.copy.kind]-- > 0);
        tiers->free_ids[MAX_COPIES - tiers->total--] = done->id;
        finish(tiers, ticket, done);
    }
}
