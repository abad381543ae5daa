/* Parses tokenizer.json. The vocabulary and the merges are nearly all of it, and as a tree of JSON values
 * they would take most of a second and 100 MB, so they are read straight into their tables. */
#pragma once

#include "base/json.h"
#include "text/vocabulary.h"

typedef struct {
    json_t *root;  /* everything but model.vocab and model.merges */
    Buffer merges; /* left and right spellings in turn, each ended by a NUL */
    size_t merge_count;
} TokenizerFile;

/* Fills the zeroed `file`, which is to be freed even after a failure. Messages name the path. */
bool tokenizer_file_read(TokenizerFile *file, const char *path, Vocabulary *vocabulary, Error *error);
void tokenizer_file_free(TokenizerFile *file);
