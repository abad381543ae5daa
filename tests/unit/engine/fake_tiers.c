#include "engine/fake_tiers.h"

#include <string.h>

#include "backend/step_check.h"
#include "base/memory.h"

FakeDisk *fake_disk_new(int pages, int page_tokens) {
    FakeDisk *disk = xmalloc(sizeof *disk);
    *disk =
        (FakeDisk){pages, xcalloc(pages, sizeof(StoredPage)), xcalloc(pages, page_tokens * sizeof(FakeCell))};
    return disk;
}

void fake_disk_free(FakeDisk *disk) {
    if (!disk) return;
    free(disk->stored);
    free(disk->cells);
    free(disk);
}

static int below(FakeTiers *tiers, int bound) { return (int)(mix64(tiers->random++) % (uint64_t)bound); }

static size_t page_bytes(const FakeTiers *tiers) {
    return tiers->device->plan.page_tokens * sizeof(FakeCell);
}

typedef struct {
    FakeCell *from, *to; /* NULL if it moves no page */
} Ends;

static Ends ends_of(const FakeTiers *tiers, const Copy *copy) {
    size_t tokens = tiers->device->plan.page_tokens;
    FakeCell *device = tiers->device->cells + copy->page * tokens;
    FakeCell *host = tiers->host + copy->host_page * tokens;
    FakeCell *disk = tiers->disk ? tiers->disk->cells + copy->disk_page * tokens : NULL;
    switch (copy->kind) {
    case COPY_SAVE: return (Ends){device, host};
    case COPY_LOAD: return (Ends){host, device};
    case COPY_READ: return (Ends){disk, device};
    case COPY_WRITE: return (Ends){host, disk};
    default: return (Ends){0};
    }
}

static StoredPage *record_of(const FakeTiers *tiers, const Copy *copy) {
    CHECK(tiers->disk);
    return &tiers->disk->stored[copy->disk_page];
}

static uint64_t spoiled(const Copy *copy) { return mix64(~(uint64_t)copy->id); }

static void start(FakeTiers *tiers, const Copy *copy) {
    CHECK(tiers->copy_count < MAX_COPIES);
    FakeCopy *started = &tiers->copies[tiers->copy_count++];
    *started = (FakeCopy){.copy = *copy,
                          .waits_left =
                              (int)(tiers->submitted - tiers->waited) + below(tiers, tiers->most_waits + 1)};
    Ends ends = ends_of(tiers, copy);
    if (!ends.from || !ends.to) return;
    started->cells = xmemdup(ends.from, page_bytes(tiers));
    for (int i = 0; i < tiers->device->plan.page_tokens; i++) ends.to[i].value = spoiled(copy);
    if (copy->kind == COPY_WRITE) *record_of(tiers, copy) = (StoredPage){0};
}

static bool finish(FakeTiers *tiers, const FakeCopy *started) {
    const Copy *copy = &started->copy;
    tiers->finished[copy->kind]++;
    if (copy->kind == COPY_CLEAR) {
        CHECK(tiers->disk);
        memset(tiers->disk->stored, 0, tiers->disk->pages * sizeof(StoredPage));
    }
    if (copy->kind == COPY_STAMP && record_of(tiers, copy)->stamp)
        record_of(tiers, copy)->stamp = copy->stamp;
    Ends ends = ends_of(tiers, copy);
    if (!ends.from || !ends.to) return true;

    CHECK(memcmp(ends.from, started->cells, page_bytes(tiers)) == 0);
    for (int i = 0; i < tiers->device->plan.page_tokens; i++) CHECK(ends.to[i].value == spoiled(copy));
    bool saves = copy->kind == COPY_SAVE || copy->kind == COPY_WRITE;
    if (tiers->failure_odds && !below(tiers, tiers->failure_odds * (saves ? 10 : 1))) return false;
    if (copy->kind == COPY_READ && memcmp(&record_of(tiers, copy)->key, &copy->key, sizeof(PageKey)) != 0)
        return false;
    memcpy(ends.to, started->cells, page_bytes(tiers));
    for (int i = 0; i < tiers->device->plan.page_tokens; i++) ends.to[i].step = 0;
    if (copy->kind == COPY_WRITE) *record_of(tiers, copy) = (StoredPage){copy->key, copy->stamp};
    return true;
}

/* The device runs a step as it is submitted, so all earlier ones have run by now. */
static void submit(Backend *backend, const Step *step) {
    FakeTiers *tiers = (FakeTiers *)backend;
    Fake *device = tiers->device;
    CHECK(tiers->submitted - tiers->waited < STEPS_IN_FLIGHT && !device->owes_masks);
    CHECK(step_is_in_bounds(step, &device->plan, &device->program));
    for (int i = 0; i < step->copy_count; i++) start(tiers, &step->copies[i]);
    tiers->has_entries[tiers->submitted++ % STEPS_IN_FLIGHT] = step->entry_count > 0;
    if (step->entry_count) device->backend.submit(&device->backend, step);
}

static void supply_masks(Backend *backend, const uint32_t *masks) {
    Backend *device = &((FakeTiers *)backend)->device->backend;
    device->supply_masks(device, masks);
}

static bool wait_for_step(Backend *backend, StepResult *result, Error *error) {
    FakeTiers *tiers = (FakeTiers *)backend;
    Backend *device = &tiers->device->backend;
    *result = (StepResult){0};
    if (tiers->has_entries[tiers->waited++ % STEPS_IN_FLIGHT] && !device->wait(device, result, error))
        return false;
    result->copies = tiers->results;
    int kept = 0;
    bool writer_is_behind = false;
    for (int i = 0; i < tiers->copy_count; i++) {
        FakeCopy *started = &tiers->copies[i];
        int kind = started->copy.kind;
        bool in_order = kind >= COPY_WRITE;
        if (started->waits_left-- > 0 || tiers->stuck[kind] || (in_order && writer_is_behind) ||
            (tiers->most_results && result->copy_count == tiers->most_results)) {
            writer_is_behind |= in_order;
            tiers->copies[kept++] = *started;
            continue;
        }
        tiers->results[result->copy_count++] =
            (CopyResult){started->copy.id, finish(tiers, started), tiers->seconds[kind]};
        free(started->cells);
    }
    tiers->copy_count = kept;
    return true;
}

static void close_tiers(Backend *backend) {
    FakeTiers *tiers = (FakeTiers *)backend;
    tiers->device->backend.close(&tiers->device->backend);
    for (int i = 0; i < tiers->copy_count; i++) free(tiers->copies[i].cells);
    free(tiers->copies);
    free(tiers->host);
    free(tiers);
}

FakeTiers *fake_tiers_open(Fake *device, int host_pages, bool keeps_host, FakeDisk *disk) {
    device->plan.tiers = (TierPlan){.host_pages = host_pages,
                                    .disk_pages = disk ? disk->pages : 0,
                                    .keeps_host = keeps_host,
                                    .stored = disk ? disk->stored : NULL};
    FakeTiers *tiers = xcalloc(1, sizeof *tiers);
    tiers->backend = (Backend){
        .submit = submit, .supply_masks = supply_masks, .wait = wait_for_step, .close = close_tiers};
    tiers->device = device;
    tiers->disk = disk;
    tiers->host = xcalloc(host_pages, page_bytes(tiers));
    tiers->copies = xmalloc(MAX_COPIES * sizeof(FakeCopy));
    return tiers;
}
