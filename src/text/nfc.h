/* Unicode's canonical composition as the tokenizers library does it, in O(size log size). */
#pragma once

#include "base/buffer.h"

enum { NFC_MAX_SHRINK = 4 }; /* the result is never shorter than the text divided by this */

/* Appends the NFC form of `text`, which must be valid UTF-8. */
void nfc_append(Buffer *out, const char *text, size_t size);
