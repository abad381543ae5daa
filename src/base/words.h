/* Small questions about strings. */
#pragma once

#include <stdbool.h>
#include <string.h>

/* Whether `word` is in `list`, which may be NULL, and whose words are parted by any of `separators`. */
static inline bool is_listed(const char *list, const char *separators, const char *word) {
    size_t size = strlen(word);
    for (const char *at = list; at && *(at += strspn(at, separators));) {
        size_t length = strcspn(at, separators);
        if (length == size && memcmp(at, word, size) == 0) return true;
        at += length;
    }
    return false;
}

static inline bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}
