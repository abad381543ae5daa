/* A temporary checkpoint folder for cmocka tests, written tensor by tensor. */
#pragma once

#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#include "base/json.h"
#include "base/memory.h"

typedef struct {
    char folder[64];
    Buffer header, data; /* of the shard being written */
    Error error;
} Scratch;

#define SCRATCH_TEST(test) cmocka_unit_test_setup_teardown(test, scratch_open, scratch_close)

static inline int scratch_open(void **state) {
    Scratch *scratch = *state = xcalloc(1, sizeof *scratch);
    snprintf(scratch->folder, sizeof scratch->folder, P_tmpdir "/nibble-checkpoint-XXXXXX");
    return !mkdtemp(scratch->folder);
}

static inline int scratch_remove(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static inline int scratch_close(void **state) {
    Scratch *scratch = *state;
    int failed = nftw(scratch->folder, scratch_remove, 8, FTW_DEPTH | FTW_PHYS);
    free(scratch);
    return failed;
}

static inline void put_bytes(const Scratch *scratch, const char *file, const void *bytes, size_t size) {
    char *path = xasprintf("%s/%s", scratch->folder, file);
    FILE *stream = fopen(path, "wb");
    CHECK(stream && fwrite(bytes, 1, size, stream) == size && fclose(stream) == 0);
    free(path);
}

/* The tests write JSON with single quotes. The caller frees the result. */
static inline char *requote(const char *text) {
    char *copy = xstrdup(text);
    for (char *quote = copy; (quote = strchr(quote, '\''));) *quote = '"';
    return copy;
}

static inline void put_json(const Scratch *scratch, const char *file, const char *text) {
    char *json = requote(text);
    put_bytes(scratch, file, json, strlen(json));
    free(json);
}

static inline json_t *parse(const char *text) {
    char *json = requote(text);
    json_t *value = json_loads(json, 0, NULL);
    CHECK(value);
    free(json);
    return value;
}

/* `shape` is such as "8,1". */
static inline void add_tensor(Scratch *scratch, const char *name, const char *dtype, const char *shape,
                              const void *data, size_t size) {
    buffer_printf(&scratch->header, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[%s],\"data_offsets\":[%zu,%zu]}",
                  name, dtype, shape, scratch->data.size, scratch->data.size + size);
    buffer_append(&scratch->data, data, size);
}

/* Ends the shard and gives its bytes. Its data starts at an odd address, which the format allows. */
static inline Buffer take_shard(Scratch *scratch) {
    Buffer file = {0};
    buffer_append(&file, &(uint64_t){0}, 8);
    buffer_printf(&file, "{\"__metadata__\":{}%s}", buffer_text(&scratch->header));
    if (file.size % 2 == 0) buffer_putc(&file, ' ');
    memcpy(file.data, &(uint64_t){file.size - 8}, 8);
    buffer_append(&file, buffer_text(&scratch->data), scratch->data.size);
    buffer_free(&scratch->header);
    buffer_free(&scratch->data);
    return file;
}

static inline void put_shard(Scratch *scratch, const char *name) {
    Buffer file = take_shard(scratch);
    put_bytes(scratch, name, file.data, file.size);
    buffer_free(&file);
}

static inline void assert_says(const Error *error, const char *words) {
    if (!strstr(error->message, words)) fail_msg("expected \"%s\" in \"%s\"", words, error->message);
}
