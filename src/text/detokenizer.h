/* Turns tokens into text as they are generated. Every piece is valid UTF-8. One thread at a time; there is
 * nothing to free, and a copy is a snapshot. */
#pragma once

#include "text/tokenizer.h"

/* Set `tokenizer` and `skip_special_tokens`, and zero the rest. */
typedef struct {
    const Tokenizer *tokenizer;
    bool skip_special_tokens;
    uint8_t held[4]; /* the start of a character whose end has not come yet */
    uint8_t held_size;
} Detokenizer;

/* Appends the characters that `id` completes, which may be none. Any id is allowed. */
void detokenizer_push(Detokenizer *detokenizer, int32_t id, Buffer *text);

/* Ends the stream: an unfinished character becomes U+FFFD. The detokenizer can then start another. */
void detokenizer_finish(Detokenizer *detokenizer, Buffer *text);

/* Appends the text of `ids`, special tokens too. Bytes that form no character become U+FFFD. */
void detokenize_all(const Tokenizer *tokenizer, const int32_t *ids, size_t count, Buffer *text);
