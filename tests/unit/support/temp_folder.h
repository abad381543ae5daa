/* Temporary folders, such as one that stands for a machine's /proc, /sys and /dev. */
#pragma once

#include <ftw.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/memory.h"

static inline char *temp_folder_new(void) {
    char *folder = xstrdup(P_tmpdir "/nibble-test-XXXXXX");
    CHECK(mkdtemp(folder));
    return folder;
}

static inline int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

/* With all that it holds. It frees the name too. */
static inline void temp_folder_remove(char *folder) {
    CHECK(nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS) == 0);
    free(folder);
}

/* Makes any folders that `name` has in it. */
static inline void write_file(const char *folder, const char *name, const void *bytes, size_t size) {
    char *path = xasprintf("%s/%s", folder, name);
    for (char *slash = path + strlen(folder); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "wb");
    CHECK(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
    free(path);
}

static inline void write_text(const char *folder, const char *name, const char *text) {
    write_file(folder, name, text, strlen(text));
}

/* A cmocka test whose state is a new folder. */
#define FOLDER_TEST(test) cmocka_unit_test_setup_teardown(test, set_up_folder, tear_down_folder)

static inline int set_up_folder(void **state) {
    *state = temp_folder_new();
    return 0;
}

static inline int tear_down_folder(void **state) {
    temp_folder_remove(*state);
    return 0;
}
