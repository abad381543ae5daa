/* Skipping ASCII, which most prompts are nearly all of. Internal to the tokenizer. */
#pragma once

#include <stdint.h>
#include <string.h>

/* How many bytes at the start of the text are ASCII. */
static inline size_t ascii_size(const char *text, size_t size) {
    size_t at = 0;
    for (uint64_t word; size - at >= sizeof word; at += sizeof word) {
        memcpy(&word, text + at, sizeof word);
        if (word & 0x8080808080808080) break;
    }
    while (at < size && (uint8_t)text[at] < 0x80) at++;
    return at;
}
