#include "chat/turn.h"

#include <inttypes.h>
#include <stdio.h>

#include "base/memory.h"
#include "base/mix.h"

void turn_free(Turn *turn) {
    for (size_t i = 0; i < turn->count; i++) {
        buffer_free(&turn->blocks[i].text);
        free(turn->blocks[i].name);
    }
    free(turn->blocks);
    *turn = (Turn){0};
}

void turn_join(const Turn *turn, BlockKind kind, Buffer *out) {
    for (size_t i = 0; i < turn->count; i++) {
        const Block *block = &turn->blocks[i];
        if (block->kind == kind) buffer_append(out, buffer_text(&block->text), block->text.size);
    }
}

bool turn_next(const Turn *turn, TurnCursor *cursor, TurnEvent *event) {
    if (cursor->block == turn->count) return false;
    const Block *block = &turn->blocks[cursor->block];
    *event = (TurnEvent){.block = block, .block_index = cursor->block};
    if (!cursor->begun) {
        event->step = TURN_BEGIN;
        cursor->begun = true;
    } else if (cursor->bytes < block->text.size) {
        event->step = TURN_DELTA;
        event->text = block->text.data + cursor->bytes;
        event->size = block->text.size - cursor->bytes;
        cursor->bytes = block->text.size;
    } else if (block->closed) {
        event->step = TURN_END;
        *cursor = (TurnCursor){.block = cursor->block + 1};
    } else {
        return false;
    }
    return true;
}

void turn_close(Turn *turn) {
    if (turn->count) turn_last(turn)->closed = true;
}

static Block *open_block(Turn *turn, BlockKind kind) {
    turn_close(turn);
    RESERVE(turn->blocks, turn->capacity, turn->count + 1);
    turn->blocks[turn->count++] = (Block){.kind = kind};
    return turn_last(turn);
}

void turn_add_text(Turn *turn, BlockKind kind, const char *text, size_t size) {
    if (!size) return;
    if (!turn->count || turn_last(turn)->closed || turn_last(turn)->kind != kind) open_block(turn, kind);
    buffer_append(&turn_last(turn)->text, text, size);
}

void turn_add_call(Turn *turn, const char *name, uint64_t id_seed) {
    Block *call = open_block(turn, BLOCK_CALL);
    call->name = xstrdup(name);
    call->index = turn->call_count++;
    (void)snprintf(call->id, sizeof call->id, "%016" PRIx64, mix64(mix64(id_seed) + (uint64_t)call->index));
}
