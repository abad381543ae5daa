/* A temporary checkpoint folder for cmocka tests, written tensor by tensor. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "support/quoted_json.h"
#include "support/temp_folder.h"

typedef struct {
    char *folder;
    Buffer header, data; /* of the shard being written */
    Error error;
} Scratch;

#define SCRATCH_TEST(test) cmocka_unit_test_setup_teardown(test, scratch_open, scratch_close)

static inline int scratch_open(void **state) {
    Scratch *scratch = *state = xcalloc(1, sizeof *scratch);
    scratch->folder = temp_folder_new();
    return 0;
}

static inline int scratch_close(void **state) {
    Scratch *scratch = *state;
    temp_folder_remove(scratch->folder);
    free(scratch);
    return 0;
}

static inline void put_bytes(const Scratch *scratch, const char *file, const void *bytes, size_t size) {
    write_file(scratch->folder, file, bytes, size);
}

/* `text` is as for requote. */
static inline void put_json(const Scratch *scratch, const char *file, const char *text) {
    char *json = requote(text);
    put_bytes(scratch, file, json, strlen(json));
    free(json);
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
