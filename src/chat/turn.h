/* The assistant's turn as a parser finds it: blocks of reasoning, text and tool calls, in the model's order.
 *
 * A turn only grows, and only its last block may be open. A whole reply reads the blocks; a stream reads the
 * same bytes as events, through a cursor. One thread at a time. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

typedef enum { BLOCK_REASONING, BLOCK_TEXT, BLOCK_CALL } BlockKind;

typedef struct {
    BlockKind kind;
    Buffer text; /* never empty but in an open call. A call's are its JSON arguments. */
    bool closed; /* nothing will be added */

    /* BLOCK_CALL. All but `cut` are set from the start. */
    char *name;
    char id[17]; /* hex digits, unique to the call; a wire format adds its prefix, such as "call_" */
    int index;   /* among the turn's calls */
    bool cut;    /* the output ended inside it, so its arguments are unfinished and perhaps not JSON */
} Block;

/* A zeroed turn is empty. */
typedef struct {
    Block *blocks;
    size_t count, capacity;
    int call_count;
} Turn;

void turn_free(Turn *turn);

/* Appends the text of all blocks of a kind. */
void turn_join(const Turn *turn, BlockKind kind, Buffer *out);

/* Each block gives one BEGIN, any number of DELTAs and, once it is closed, one END. Blocks never overlap. */
typedef enum { TURN_BEGIN, TURN_DELTA, TURN_END } TurnStep;

/* Holds until the turn next grows. */
typedef struct {
    TurnStep step;
    const Block *block;
    size_t block_index;
    const char *text; /* TURN_DELTA: at least one byte of block->text */
    size_t size;
} TurnEvent;

/* How far a stream has read. Zeroed, it is at the start. */
typedef struct {
    size_t block, bytes;
    bool begun;
} TurnCursor;

/* Moves the cursor over the next event. False when it has caught up. */
bool turn_next(const Turn *turn, TurnCursor *cursor, TurnEvent *event);

/* For parsers. Text extends an open block of its kind; otherwise, as a call does, it closes the last block
 * and opens another. */
void turn_add_text(Turn *turn, BlockKind kind, const char *text, size_t size);
void turn_add_call(Turn *turn, const char *name, uint64_t id_seed);
void turn_close(Turn *turn);

static inline Block *turn_last(const Turn *turn) { return &turn->blocks[turn->count - 1]; }
