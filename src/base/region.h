/* A large stretch of zeroed memory, of which only the touched parts become resident. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/error.h"

typedef struct {
    uint8_t *data;
    size_t bytes;
} Region;

/* `purpose` names it in the message. Huge pages spare address translations and round residency up to 2 MiB.
 */
bool region_open(Region *region, size_t bytes, bool huge_pages, const char *purpose, Error *error);
void region_close(Region *region); /* a zeroed Region is allowed */

static inline double gibibytes(size_t bytes) { return (double)bytes / (1 << 30); }
