/* The rule for paths that come from outside: those in an index, in the hub's replies and in --revision. */
#pragma once

#include <stdbool.h>
#include <string.h>

/* Whether `path` stays inside whatever folder it is appended to: no part of it is empty, "." or "..". */
static inline bool is_inner_path(const char *path) {
    for (;; path++) {
        size_t length = strcspn(path, "/");
        if (length <= 2 && strspn(path, ".") == length) return false;
        path += length;
        if (!*path) return true;
    }
}
