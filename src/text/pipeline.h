/* The steps around BPE that tokenizer.json describes. Internal to the tokenizer. */
#pragma once

#include "base/json.h"
#include "text/pattern.h"
#include "text/tokenizer.h"

enum { MAX_SPLITS = 16 };

typedef struct {
    Pattern *pattern;
    bool drops_gaps; /* text between the matches is removed; otherwise it makes pieces too */
} Split;

typedef struct {
    bool nfc;
    Split splits[MAX_SPLITS]; /* each cuts the pieces that the one before it left */
    int split_count;
    TokenList prefix, suffix; /* what add_special_tokens puts around a text */
} Pipeline;

/* Checks the model's options and the decoder too. The zeroed `pipeline` is to be freed even after a failure.
 */
bool pipeline_read(Pipeline *pipeline, const json_t *root, Error *error);
void pipeline_free(Pipeline *pipeline);
