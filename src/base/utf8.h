/* UTF-8, one code point at a time. */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

enum { UTF8_REPLACEMENT = 0xFFFD };

/* Reads the first code point of `size` bytes, at least one, and returns its length. A broken sequence is
 * U+FFFD and spans its longest valid prefix, as in Python and browsers. */
static inline size_t utf8_decode(const char *text, size_t size, uint32_t *code) {
    const unsigned char *bytes = (const unsigned char *)text;
    uint32_t lead = bytes[0];
    *code = lead < 0x80 ? lead : UTF8_REPLACEMENT;
    if (lead < 0xC2 || lead > 0xF4) return 1;
    size_t length = 2 + (lead >= 0xE0) + (lead >= 0xF0);
    /* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
    uint32_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint32_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    uint32_t value = lead & (0x7FU >> length);
    for (size_t i = 1; i < length; i++, low = 0x80, high = 0xBF) {
        if (i == size || bytes[i] < low || bytes[i] > high) return i;
        value = value << 6 | (bytes[i] & 0x3F);
    }
    *code = value;
    return length;
}

/* Whether what utf8_decode read was a broken sequence, and not a U+FFFD that the text really holds. */
static inline bool utf8_is_broken(const char *text, size_t length, uint32_t code) {
    return code == UTF8_REPLACEMENT && (length != 3 || (unsigned char)text[0] != 0xEF);
}

/* Writes one to four bytes, and returns how many. */
static inline size_t utf8_encode(char *out, uint32_t code) {
    size_t length = 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    for (size_t i = length - 1; i > 0; i--, code >>= 6) out[i] = (char)(0x80 | (code & 0x3F));
    out[0] = (char)(length == 1 ? code : (0xF00U >> length) | code);
    return length;
}

static inline void utf8_append(Buffer *out, uint32_t code) {
    char bytes[4];
    buffer_append(out, bytes, utf8_encode(bytes, code));
}
