/* Allocations that are released together. A zeroed Arena is empty. One thread at a time. */
#pragma once

#include "base/memory.h"

typedef struct {
    void **blocks;
    size_t count, capacity;
} Arena;

/* Takes over memory that free() releases, and returns it. */
static inline void *arena_keep(Arena *arena, void *block) {
    RESERVE(arena->blocks, arena->capacity, arena->count + 1);
    return arena->blocks[arena->count++] = block;
}

#define ARENA_NEW(arena, type, count) ((type *)arena_keep(arena, xcalloc((size_t)(count), sizeof(type))))
#define arena_printf(arena, ...) ((const char *)arena_keep(arena, xasprintf(__VA_ARGS__)))

static inline void arena_free(Arena *arena) {
    for (size_t i = 0; i < arena->count; i++) free(arena->blocks[i]);
    free(arena->blocks);
    *arena = (Arena){0};
}
