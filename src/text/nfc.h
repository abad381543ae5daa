/* Unicode's canonical composition as the tokenizers library does it, in O(size log size). */
#pragma once

#include <stdint.h>

#include "base/buffer.h"

enum { NFC_MAX_SHRINK = 4 }; /* the result is never shorter than the text divided by this */

/* Appends the NFC form of `text`, which must be valid UTF-8. */
void nfc_append(Buffer *out, const char *text, size_t size);

/* The same, for text with a byte of trust for each of its own. What changes gets the least of its sources. */
void nfc_append_traced(Buffer *out, Buffer *out_trust, const char *text, const uint8_t *trust, size_t size);
