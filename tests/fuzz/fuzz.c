#include "fuzz.h"

#include <ftw.h>
#include <stdio.h>
#include <unistd.h>

static char *folder;

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static void remove_folder(void) { nftw(folder, remove_entry, 2, FTW_DEPTH | FTW_PHYS); }

const char *scratch_folder(void) {
    if (folder) return folder;
    const char *parent = getenv("TMPDIR");
    folder = xasprintf("%s/nibble-fuzz-XXXXXX", parent ? parent : "/tmp");
    CHECK(mkdtemp(folder) && atexit(remove_folder) == 0);
    return folder;
}

void scratch_write(const char *name, const void *bytes, size_t size) {
    char *path = xasprintf("%s/%s", scratch_folder(), name);
    unlink(path);
    if (bytes) {
        FILE *file = fopen(path, "wb");
        CHECK(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
    }
    free(path);
}

void scratch_fill(const json_t *files, const char *const *names) {
    for (; *names; names++) {
        const json_t *value = json_object_get(files, *names);
        Buffer text = {0};
        if (json_is_string(value))
            buffer_append(&text, json_string_value(value), json_string_length(value));
        else if (value)
            json_write_value(&(JsonWriter){.out = &text}, NULL, value);
        scratch_write(*names, value ? buffer_text(&text) : NULL, text.size);
        buffer_free(&text);
    }
}

json_t *read_json(const void *text, size_t size) {
    Error error;
    return json_read_text(text, size, &error);
}

/* jansson stands in for a client, but for its own limits. */
bool is_json(const Buffer *text) {
    json_error_t fault;
    json_t *value = json_loadb(buffer_text(text), text->size, JSON_DECODE_ANY | JSON_ALLOW_NUL, &fault);
    json_decref(value);
    if (value) return true;
    enum json_error_code code = json_error_code(&fault);
    return code == json_error_numeric_overflow || code == json_error_null_byte_in_key ||
           code == json_error_stack_overflow || strstr(fault.text, "invalid Unicode");
}

bool is_utf8(const void *text, size_t size) {
    json_t *string = json_stringn(size ? text : "", size);
    json_decref(string);
    return string != NULL;
}

bool are_equal(const Buffer *a, const Buffer *b) {
    return a->size == b->size && memcmp(buffer_text(a), buffer_text(b), a->size) == 0;
}
