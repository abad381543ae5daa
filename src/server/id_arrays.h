/* A request's `prompt` of token ids, read straight from the body's text. As JSON values, 100K ids would take
 * several milliseconds to allocate and free. */
#pragma once

#include "text/tokenizer.h"

/* Set `vocab`, and zero the rest. */
typedef struct {
    int vocab;
    TokenList *lists; /* one for each prompt */
    size_t count, capacity;
} IdArrays;

/* A JsonShortcut's `read`, which replaces what `arrays` held. It takes an array of ids below `vocab` in plain
 * digits, or an array of such arrays, if none is empty. All else is left to the parser, and so gets the usual
 * checks and messages. */
size_t id_arrays_read(void *arrays, const char *text, size_t size);

void id_arrays_clear(IdArrays *arrays);
