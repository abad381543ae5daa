/* Allocation that ends the process instead of returning NULL. Release everything with free(). */
#pragma once

#include <stddef.h>
#include <stdlib.h>

#include "base/error.h"

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#ifndef MIN
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#endif
#define CEIL_DIV(a, b) (((a) + (b)-1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))

#define NEVER_NULL __attribute__((returns_nonnull))

NEVER_NULL void *xmalloc(size_t bytes);
NEVER_NULL void *xcalloc(size_t count, size_t size);
NEVER_NULL void *xrealloc(void *old, size_t bytes);
NEVER_NULL void *xaligned(size_t bytes); /* on a 64-byte boundary, not cleared */
NEVER_NULL void *xmemdup(const void *data, size_t bytes);
NEVER_NULL char *xstrdup(const char *text);
NEVER_NULL char *xasprintf(const char *format, ...) PRINTF_LIKE(1);

/* Makes room for `needed` elements in `array`, whose size_t `capacity` counts elements. */
#define RESERVE(array, capacity, needed) ((array) = reserve((array), &(capacity), (needed), sizeof *(array)))
NEVER_NULL void *reserve(void *array, size_t *capacity, size_t needed, size_t size);
