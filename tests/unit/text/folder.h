/* Temporary folders of tokenizer files. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/json.h"
#include "text/tokenizer.h"

/* What tools/record_tokenizers.py wrote: the shared model and texts, then one record for each folder. */
json_t *recorded_read(void);

/* The files of a record, by name, with the shared model filled in. The caller releases them. */
json_t *recorded_files(const json_t *recorded, size_t index);

/* Opens a folder of `files`. A string is a file's bytes; any other value is written as JSON. */
Tokenizer *open_files(json_t *files, Error *error);

/* The same for files that must open. Takes `files`. */
Tokenizer *open_good(json_t *files);
