/* What the fuzz targets share (docs/dev/testing.md). A target defines LLVMFuzzerTestOneInput, and aborts
 * through CHECK or a sanitizer when the code under test breaks its contract. */
#pragma once

#include <stdint.h>
#include <string.h>

#include "base/json.h"
#include "base/memory.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* A folder that lasts as long as the process. */
const char *scratch_folder(void);
void scratch_write(const char *name, const void *bytes, size_t size); /* NULL removes the file */

/* Makes the folder hold those of `names`, which end with NULL, that the object `files` has. A string is a
 * file's bytes, and any other value is written as JSON. */
void scratch_fill(const json_t *files, const char *const *names);

json_t *read_json(const void *text, size_t size); /* or NULL */
bool is_json(const Buffer *text);
bool is_utf8(const void *text, size_t size);
bool are_equal(const Buffer *a, const Buffer *b);
