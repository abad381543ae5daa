#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void *require(void *memory) {
    if (memory) return memory;
    fputs("nibble: out of host memory\n", stderr);
    abort();
}

void *xmalloc(size_t bytes) { return require(malloc(MAX(bytes, 1))); }

void *xcalloc(size_t count, size_t size) { return require(calloc(MAX(count, 1), MAX(size, 1))); }

void *xrealloc(void *old, size_t bytes) { return require(realloc(old, MAX(bytes, 1))); }

void *xaligned(size_t bytes) { return require(aligned_alloc(64, ROUND_UP(MAX(bytes, 1), 64))); }

void *xmemdup(const void *data, size_t bytes) {
    void *copy = xmalloc(bytes);
    if (bytes) memcpy(copy, data, bytes);
    return copy;
}

char *xstrdup(const char *text) { return require(strdup(text)); }

char *xasprintf(const char *format, ...) {
    char *text;
    va_list args;
    va_start(args, format);
    int length = vasprintf(&text, format, args);
    va_end(args);
    return require(length < 0 ? NULL : text);
}

void *reserve(void *array, size_t *capacity, size_t needed, size_t size) {
    if (array && needed <= *capacity) return array;
    *capacity = MAX(MAX(needed, 2 * *capacity), 8);
    return require(reallocarray(array, *capacity, size));
}
