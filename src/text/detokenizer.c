/* Each longest start of a character that then fails becomes one U+FFFD, as Unicode recommends and the
 * tokenizers library does. */
#include "text/detokenizer.h"

static const char replacement[] = "\xEF\xBF\xBD";

/* 0 for a byte that starts no character. */
static int character_size(uint8_t lead) {
    if (lead < 0x80) return 1;
    if (lead < 0xC2 || lead > 0xF4) return 0;
    return lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
}

/* The second byte's range rules out overlong forms, surrogates and code points past U+10FFFF. */
static bool continues(const Detokenizer *detokenizer, uint8_t byte) {
    uint8_t lead = detokenizer->held_size == 1 ? detokenizer->held[0] : 0;
    int low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    int high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    return byte >= low && byte <= high;
}

void detokenizer_push(Detokenizer *detokenizer, int32_t id, Buffer *text) {
    if (detokenizer->skip_special_tokens && tokenizer_is_special(detokenizer->tokenizer, id)) return;
    size_t size;
    const uint8_t *bytes = (const uint8_t *)tokenizer_token_bytes(detokenizer->tokenizer, id, &size);
    for (size_t i = 0; i < size; i++) {
        if (!continues(detokenizer, bytes[i])) detokenizer_finish(detokenizer, text);
        detokenizer->held[detokenizer->held_size++] = bytes[i];
        int whole = character_size(detokenizer->held[0]);
        if (!whole) {
            detokenizer_finish(detokenizer, text);
        } else if (detokenizer->held_size == whole) {
            buffer_append(text, detokenizer->held, whole);
            detokenizer->held_size = 0;
        }
    }
}

void detokenizer_finish(Detokenizer *detokenizer, Buffer *text) {
    if (detokenizer->held_size) buffer_puts(text, replacement);
    detokenizer->held_size = 0;
}

void detokenize_all(const Tokenizer *tokenizer, const int32_t *ids, size_t count, Buffer *text) {
    Detokenizer detokenizer = {.tokenizer = tokenizer};
    for (size_t i = 0; i < count; i++) detokenizer_push(&detokenizer, ids[i], text);
    detokenizer_finish(&detokenizer, text);
}
