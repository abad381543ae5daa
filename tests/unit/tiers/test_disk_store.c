/* The stored format, against the sample that tools/record_cache_sample.py wrote, and sharing a folder. */
#include <sys/stat.h>
#include <unistd.h>

#include "backend/tiers/disk_store.h"
#include "checkpoint/scratch.h"

#define SAMPLE "tests/unit/tiers/version-1"
#define STEM "0123456789abcdeffedcba9876543210"
#define INDEX STEM "-00.index"
#define PAGES STEM "-00.pages"

enum { BLOCK = DISK_BLOCK_BYTES, COUNT = 3, PART = 1000, RECORD = 48 };

static const Identity IDENTITY = {{0x0123456789abcdef, 0xfedcba9876543210}}, OTHER = {{1, 2}};
static const StoredPage FIRST = {{{1, 2}, 0}, 700}, THIRD = {{{3, 4}, 1}, 500};

static DiskStore *try_open(Scratch *scratch, Identity identity, int pages, int folder_pages) {
    return disk_store_open(&(DiskOptions){.path = scratch->folder,
                                          .identity = identity,
                                          .pages = pages,
                                          .page_bytes = BLOCK,
                                          .folder_bytes = (size_t)folder_pages * BLOCK},
                           &scratch->error);
}

static DiskStore *open_store(Scratch *scratch) {
    DiskStore *store = try_open(scratch, IDENTITY, COUNT, 2 * COUNT);
    CHECK(store);
    return store;
}

static Buffer read_file(const char *folder, const char *name) {
    Buffer bytes = {0};
    char *path = xasprintf("%s/%s", folder, name);
    CHECK(buffer_read_file(&bytes, path, &(Error){0}));
    free(path);
    return bytes;
}

static void copy_sample(const Scratch *scratch, const char *name) {
    Buffer bytes = read_file(SAMPLE, name);
    put_bytes(scratch, name, bytes.data, bytes.size);
    buffer_free(&bytes);
}

/* Zeroed if there is no such file. */
static struct stat status_of(const Scratch *scratch, const char *name) {
    struct stat status = {0};
    char *path = xasprintf("%s/%s", scratch->folder, name);
    (void)stat(path, &status);
    free(path);
    return status;
}

static bool write_page(DiskStore *store, int page, StoredPage stored, char fill, size_t bytes) {
    _Alignas(BLOCK) char data[BLOCK] = {0};
    memset(data, fill, bytes);
    return disk_store_write(store, page, stored, data, bytes);
}

/* Whether the page is found and read, in which case it must be right. */
static bool has_page(DiskStore *store, int page, StoredPage stored, char fill, size_t bytes) {
    _Alignas(BLOCK) char data[BLOCK];
    const StoredPage *found = &disk_store_pages(store)[page];
    if (!found->stamp || !disk_store_read(store, page, found->key, data, bytes)) return false;
    assert_memory_equal(found, &stored, sizeof stored);
    for (size_t i = 0; i < bytes; i++) assert_int_equal(data[i], fill);
    return true;
}

static void the_sample_is_read_and_written_again_to_the_byte(void **state) {
    Scratch *scratch = *state;
    copy_sample(scratch, INDEX);
    copy_sample(scratch, PAGES);
    DiskStore *store = open_store(scratch);
    assert_int_equal(disk_store_secret(store), 0x1122334455667788);
    assert_true(has_page(store, 0, FIRST, 'a', BLOCK) && has_page(store, 2, THIRD, 'c', PART));
    assert_int_equal(disk_store_pages(store)[1].stamp, 0);
    _Alignas(BLOCK) char data[BLOCK];
    assert_false(disk_store_read(store, 0, THIRD.key, data, BLOCK));

    assert_true(disk_store_clear(store));
    assert_int_equal(status_of(scratch, PAGES).st_size, 0);
    assert_true(write_page(store, 0, (StoredPage){FIRST.key, 1}, 'a', BLOCK) &&
                write_page(store, 2, THIRD, 'c', PART));
    disk_store_stamp(store, 0, FIRST.stamp);
    disk_store_close(store);
    const char *names[] = {INDEX, PAGES};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        Buffer expected = read_file(SAMPLE, names[i]), found = read_file(scratch->folder, names[i]);
        assert_int_equal(found.size, expected.size);
        assert_memory_equal(found.data, expected.data, found.size);
        assert_int_equal(status_of(scratch, names[i]).st_mode & 0777, 0600);
        buffer_free(&expected);
        buffer_free(&found);
    }
}

static void any_changed_byte_of_the_index_loses_its_page_or_all(void **state) {
    Scratch *scratch = *state;
    Buffer index = read_file(SAMPLE, INDEX);
    for (size_t at = 0; at < index.size; at++) {
        index.data[at] ^= 2;
        put_bytes(scratch, INDEX, index.data, index.size);
        index.data[at] ^= 2;
        copy_sample(scratch, PAGES);
        DiskStore *store = open_store(scratch);
        size_t record = at / RECORD; /* the header is 0 */
        assert_int_equal(has_page(store, 0, FIRST, 'a', BLOCK), record > 1);
        assert_int_equal(has_page(store, 2, THIRD, 'c', PART), record == 1 || record == 2);
        assert_int_equal(disk_store_pages(store)[1].stamp, 0);
        disk_store_close(store);
    }
    buffer_free(&index);
}

static void a_lower_limit_cuts_the_store(void **state) {
    Scratch *scratch = *state;
    copy_sample(scratch, INDEX);
    copy_sample(scratch, PAGES);
    DiskStore *store = try_open(scratch, IDENTITY, 1, 1);
    assert_true(has_page(store, 0, FIRST, 'a', BLOCK));
    assert_int_equal(status_of(scratch, PAGES).st_size, BLOCK);
    disk_store_close(store);
}

static void stores_share_the_limit_and_only_unused_ones_give_way(void **state) {
    Scratch *scratch = *state;
    put_bytes(scratch, "notes.pages", "mine", 4);
    DiskStore *first = try_open(scratch, IDENTITY, 3, 3), *second = try_open(scratch, IDENTITY, 3, 3);
    assert_true(disk_store_secret(first) != disk_store_secret(second));
    assert_true(write_page(first, 0, FIRST, 'a', BLOCK) && write_page(first, 1, THIRD, 'c', BLOCK));
    assert_true(write_page(second, 0, THIRD, 'x', BLOCK));
    assert_false(write_page(second, 1, FIRST, 'y', BLOCK));
    assert_true(write_page(second, 0, FIRST, 'y', BLOCK));
    assert_true(has_page(first, 0, FIRST, 'a', BLOCK) && has_page(second, 0, FIRST, 'y', BLOCK));

    disk_store_close(first);
    assert_true(write_page(second, 1, THIRD, 'z', BLOCK));
    assert_false(status_of(scratch, PAGES).st_nlink || status_of(scratch, INDEX).st_nlink);
    assert_int_equal(status_of(scratch, "notes.pages").st_size, 4);
    disk_store_close(second);
}

static void clearing_reaches_unused_stores_of_the_same_identity_only(void **state) {
    Scratch *scratch = *state;
    DiskStore *stores[] = {open_store(scratch), open_store(scratch), open_store(scratch),
                           try_open(scratch, OTHER, COUNT, 2 * COUNT)};
    for (int i = 0; i < 4; i++) assert_true(write_page(stores[i], 0, FIRST, 'a', BLOCK));
    disk_store_close(stores[2]);
    disk_store_close(stores[3]);
    assert_true(disk_store_clear(stores[0]));
    assert_int_equal(status_of(scratch, STEM "-01.pages").st_size, BLOCK);
    assert_false(status_of(scratch, STEM "-02.pages").st_nlink);
    stores[3] = try_open(scratch, OTHER, COUNT, 2 * COUNT);
    assert_true(has_page(stores[3], 0, FIRST, 'a', BLOCK));
    disk_store_close(stores[0]);
    disk_store_close(stores[1]);
    disk_store_close(stores[3]);
}

static void a_link_in_place_of_a_file_is_refused(void **state) {
    Scratch *scratch = *state;
    put_bytes(scratch, "notes", "mine", 4);
    char *notes = xasprintf("%s/notes", scratch->folder), *pages = xasprintf("%s/" PAGES, scratch->folder);
    for (int hard = 0; hard < 2; hard++) {
        assert_int_equal((hard ? link : symlink)(notes, pages), 0);
        assert_null(try_open(scratch, IDENTITY, COUNT, COUNT));
        assert_non_null(strstr(scratch->error.message, PAGES));
        assert_int_equal(status_of(scratch, "notes").st_size, 4);
        assert_int_equal(unlink(pages), 0);
    }
    free(notes);
    free(pages);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(the_sample_is_read_and_written_again_to_the_byte),
        SCRATCH_TEST(any_changed_byte_of_the_index_loses_its_page_or_all),
        SCRATCH_TEST(a_lower_limit_cuts_the_store),
        SCRATCH_TEST(stores_share_the_limit_and_only_unused_ones_give_way),
        SCRATCH_TEST(clearing_reaches_unused_stores_of_the_same_identity_only),
        SCRATCH_TEST(a_link_in_place_of_a_file_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
