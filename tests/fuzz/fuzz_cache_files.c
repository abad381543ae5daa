/* The files of --kv-cache-dir. The input is the index's length in two bytes, the index, and the pages. */
#include "backend/tiers/disk_store.h"
#include "engine/tiers.h"
#include "fuzz.h"

#define STEM "0123456789abcdeffedcba9876543210-00"

enum { PAGES = 70 }; /* more than the index is read by at a time */

static DiskStore *open_store(void) {
    Error error;
    DiskStore *store = disk_store_open(&(DiskOptions){.path = scratch_folder(),
                                                      .identity = {{0x0123456789abcdef, 0xfedcba9876543210}},
                                                      .pages = PAGES,
                                                      .page_bytes = DISK_BLOCK_BYTES,
                                                      .folder_bytes = (size_t)PAGES * DISK_BLOCK_BYTES},
                                       &error);
    CHECK(store);
    return store;
}

/* The engine must find every key, and a page must be read under no other. */
static void read_all(DiskStore *store) {
    const StoredPage *stored = disk_store_pages(store);
    Layout layout = {
        .plan = {.page_count = 1, .tiers = {.host_pages = 2, .disk_pages = PAGES, .stored = stored}}};
    Tiers tiers;
    Stamp newest = tiers_init(&tiers, &layout, (TierStats[TIER_COUNT]){0});
    _Alignas(DISK_BLOCK_BYTES) uint8_t data[DISK_BLOCK_BYTES];
    for (int page = 0; page < PAGES; page++) {
        if (!stored[page].stamp) continue;
        PageKey key = stored[page].key;
        CHECK(stored[page].stamp <= newest && tiers_locate(&tiers, key) == TIER_DISK);
        if (!disk_store_read(store, page, key, data, sizeof data)) continue;
        key.hash[1]++;
        CHECK(!disk_store_read(store, page, key, data, sizeof data));
    }
    tiers_free(&tiers);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2) return 0;
    size_t index_bytes = MIN((size_t)(data[0] | data[1] << 8), size - 2);
    scratch_write(STEM ".index", data + 2, index_bytes);
    scratch_write(STEM ".pages", data + 2 + index_bytes, size - 2 - index_bytes);
    DiskStore *store = open_store();
    read_all(store);

    /* Whatever was there, the store works from now on. */
    _Alignas(DISK_BLOCK_BYTES) uint8_t written[DISK_BLOCK_BYTES] = {data[0]}, found[DISK_BLOCK_BYTES];
    StoredPage page = {{{5, 6}, 0}, 7};
    int place = (int)(size % PAGES);
    CHECK(disk_store_write(store, place, page, written, sizeof written));
    disk_store_close(store);
    store = open_store();
    CHECK(memcmp(&disk_store_pages(store)[place], &page, sizeof page) == 0);
    CHECK(disk_store_read(store, place, page.key, found, sizeof found) &&
          !memcmp(found, written, sizeof found));
    disk_store_close(store);
    return 0;
}
