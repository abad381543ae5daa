/* Sizes as people read them. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

typedef struct {
    char text[32];
} Spelled;

static inline Spelled spell_bytes(size_t bytes) {
    Spelled size;
    bool large = bytes >= (size_t)1 << 30;
    snprintf(size.text, sizeof size.text, large ? "%.2f GiB" : "%.1f MiB",
             (double)bytes / (large ? 0x1p30 : 0x1p20));
    return size;
}
