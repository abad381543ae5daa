#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "checkpoint/safetensors.h"
#include "checkpoint/scratch.h"

#define INDEX "model.safetensors.index.json"

static void put_byte(Scratch *scratch, const char *file, const char *name, uint8_t value) {
    add_tensor(scratch, name, "U8", "1", &value, 1);
    put_shard(scratch, file);
}

static int byte_of(Scratch *scratch, const char *name) {
    TensorSet *set = tensors_open(scratch->folder, &scratch->error);
    assert_string_equal(scratch->error.message, "");
    const Tensor *tensor = tensors_find(set, name);
    int value = tensor ? tensor->data[0] : -1;
    tensors_close(set);
    return value;
}

static void assert_refused(Scratch *scratch, const char *words) {
    assert_null(tensors_open(scratch->folder, &scratch->error));
    assert_says(&scratch->error, words);
}

static void the_index_then_the_single_file_outrank_other_shards(void **state) {
    Scratch *scratch = *state;
    assert_refused(scratch, "no .safetensors file");
    put_bytes(scratch, "._a.safetensors", "junk", 4);
    put_byte(scratch, "a.safetensors", "x", 1);
    put_byte(scratch, "b.safetensors", "y", 2);
    assert_int_equal(byte_of(scratch, "x"), 1);
    assert_int_equal(byte_of(scratch, "y"), 2);

    add_tensor(scratch, "z", "U8", "1", "\x05", 1);
    put_byte(scratch, "c.safetensors", "x", 3);
    assert_refused(scratch, "x is in both");

    put_byte(scratch, "model.safetensors", "x", 4);
    assert_int_equal(byte_of(scratch, "x"), 4);
    assert_int_equal(byte_of(scratch, "y"), 2); /* a spare one */

    put_json(scratch, INDEX, "{'weight_map': {'z': 'c.safetensors', 'x': 'a.safetensors'}}");
    assert_int_equal(byte_of(scratch, "x"), 1);
    assert_int_equal(byte_of(scratch, "z"), 5);
    assert_int_equal(byte_of(scratch, "y"), 2);
}

static void a_bad_index_is_refused(void **state) {
    static const char *const cases[][2] = {
        {"{}", "weight_map"},
        {"[]", "expected an object"},
        {"{'weight_map': {'x': 1}}", "no file of that folder"},
        {"{'weight_map': {'x': '/a.safetensors'}}", "no file of that folder"},
        {"{'weight_map': {'x': 'b/../../a.safetensors'}}", "no file of that folder"},
        {"{'weight_map': {'x': '../a.safetensors'}}", "no file of that folder"},
        {"{'weight_map': {'x': './../a.safetensors'}}", "no file of that folder"},
        {"{'weight_map': {'x': './gone.safetensors'}}", "gone.safetensors cannot be opened"},
        {"{'weight_map': {'x': '..'}}", "no file of that folder"},
        {"{'weight_map': {'x': ''}}", "no file of that folder"},
        {"{'weight_map': {'x': 'folder'}}", "not a regular file"},
        {"{'weight_map': {'x': 'gone.safetensors'}}", "gone.safetensors cannot be opened"},
    };
    put_json(*state, "folder/notes.json", "{}");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        put_json(*state, INDEX, cases[i][0]);
        assert_refused(*state, cases[i][1]);
    }
}

static void sizes_must_agree(void **state) {
    static const char *const shapes[] = {"3", "", "-2,-1", "2.0", "2,9223372036854775807,4"};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        add_tensor(*state, "odd", "F16", shapes[i], "abcd", 4);
        put_shard(*state, "model.safetensors");
        assert_refused(*state, "offsets of odd disagree");
    }
}

static void types_that_no_reader_takes_are_passed_over(void **state) {
    add_tensor(*state, "mask", "BOOL", "1,1,1,1,1,2", "ab", 2);
    put_byte(*state, "model.safetensors", "x", 7);
    assert_int_equal(byte_of(*state, "x"), 7);
}

static void every_other_length_is_refused(void **state) {
    add_tensor(*state, "x", "F32", "2", "abcdefgh", 8);
    Buffer file = take_shard(*state);
    for (size_t size = 0; size < file.size; size++) {
        put_bytes(*state, "model.safetensors", file.data, size);
        assert_refused(*state, "model.safetensors is truncated");
    }
    put_bytes(*state, "model.safetensors", file.data, file.size + 1);
    assert_refused(*state, "model.safetensors is damaged");
    buffer_free(&file);
}

static void other_files_in_its_place_are_named(void **state) {
    put_json(*state, "model.safetensors", "version https://git-lfs.github.com/spec/v1\n");
    assert_refused(*state, "Git LFS pointer");
    put_json(*state, "model.safetensors", "<!DOCTYPE html>");
    assert_refused(*state, "not a safetensors file");
    put_bytes(*state, "model.safetensors", (char[64]){0}, 64);
    assert_refused(*state, "not a safetensors file");
}

static bool is_cached(const uint8_t *byte) {
    uint8_t resident;
    assert_int_equal(mincore((void *)(byte - (uintptr_t)byte % (uintptr_t)getpagesize()), 1, &resident), 0);
    return resident & 1;
}

static void pages_leave_the_page_cache_only_if_asked(void **state) {
    enum { BYTES = 4 << 20 };
    Scratch *scratch = *state;
    uint8_t *zeros = xcalloc(BYTES, 1);
    add_tensor(scratch, "x", "U8", "4194304", zeros, BYTES);
    put_shard(scratch, "model.safetensors");
    free(zeros);
    int folder = open(scratch->folder, O_RDONLY | O_CLOEXEC);
    int file = openat(folder, "model.safetensors", O_RDONLY | O_CLOEXEC);
    struct statfs system;
    CHECK(fsync(file) == 0 && fstatfs(file, &system) == 0); /* pages that are not yet written would stay */
    close(file);
    close(folder);
    if (system.f_type == TMPFS_MAGIC) skip();

    TensorSet *set = tensors_open(scratch->folder, &scratch->error);
    const uint8_t *middle = tensors_find(set, "x")->data + BYTES / 2;
    assert_int_equal(*middle, 0);
    tensors_count_read(set, 1 << 30);
    assert_true(is_cached(middle));
    tensors_keep_evicting(set);
    tensors_count_read(set, 1 << 30);
    assert_false(is_cached(middle));
    assert_int_equal(*middle, 0);
    tensors_close(set);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(the_index_then_the_single_file_outrank_other_shards),
        SCRATCH_TEST(a_bad_index_is_refused),
        SCRATCH_TEST(sizes_must_agree),
        SCRATCH_TEST(pages_leave_the_page_cache_only_if_asked),
        SCRATCH_TEST(types_that_no_reader_takes_are_passed_over),
        SCRATCH_TEST(every_other_length_is_refused),
        SCRATCH_TEST(other_files_in_its_place_are_named),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
