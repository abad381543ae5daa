/* A place in a grammar, with a store of its own for the states that the output visits. So sequences share
 * nothing that changes, and all that one has cost is freed with it. One thread at a time. */
#pragma once

#include "grammar/grammar.h"

typedef struct Cursor Cursor;

enum { MASK_PATIENCE_SECONDS = 2 }; /* of processor time for one call of cursor_advance */

/* All work stops once `*abandoned` is set. `*compiling` is set while a tool's grammar is compiled or waited
 * for. All three are borrowed. */
Cursor *cursor_open(const Grammar *grammar, const atomic_bool *abandoned, atomic_bool *compiling);
void cursor_close(Cursor *cursor);

typedef struct {
    const int32_t *ids;
    int count;
} Tokens;

/* Moves over `accepted`, which earlier masks have allowed. Then it writes the mask of the next token, and
 * one more after each draft up to the first that is refused. Returns how many masks it wrote, or 0 for a
 * failure, which is final. */
int cursor_advance(Cursor *cursor, Tokens accepted, Tokens drafts, uint32_t *masks, Error *error);
