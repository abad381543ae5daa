/* Hands out device addresses. The same code runs once to count a model's memory, and once to place it. */
#pragma once

#include "backend/cuda/kernels/launch.h"

enum { DEVICE_ALIGNMENT = 256 };

/* Zeroed, it only counts, and its addresses are distinct but lead nowhere. */
typedef struct {
    uint8_t *block; /* cleared memory to hand out */
    size_t used;

    /* Or else a call for each piece, around which a sanitizer can see. */
    void *(*allocate)(void *context, size_t bytes);
    void *context;
} Allocator;

static inline void *allocator_take(Allocator *allocator, size_t bytes) {
    uintptr_t start = allocator->block ? (uintptr_t)allocator->block : (uintptr_t)1 << 40;
    size_t offset = allocator->used;
    allocator->used += ROUND_UP(bytes, DEVICE_ALIGNMENT);
    return allocator->allocate ? allocator->allocate(allocator->context, bytes) : (void *)(start + offset);
}
