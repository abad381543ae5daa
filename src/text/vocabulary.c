#include "text/vocabulary.h"

#include <string.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/memory.h"
#include "base/utf8.h"

/* Printable Latin-1 spells itself. The other 68 bytes take U+0100 to U+0143, in order. */
static int letter_of_byte(int byte) {
    if (byte <= 0x20) return 0x100 + byte;
    if (byte >= 0x7F && byte <= 0xA0) return 0x121 + byte - 0x7F;
    return byte == 0xAD ? 0x143 : byte;
}

static int byte_of_letter(int letter) {
    if (letter < 0x100) return letter_of_byte(letter) == letter ? letter : -1;
    if (letter <= 0x120) return letter - 0x100;
    if (letter < 0x143) return letter - 0x121 + 0x7F;
    return letter == 0x143 ? 0xAD : -1;
}

/* Fills `bytes`, which has room for `*size`, and updates `*size`. Returns whether the token is verbatim. */
static bool unspell(const char *spelling, size_t *size, char *bytes) {
    const uint8_t *at = (const uint8_t *)spelling, *end = at + *size;
    size_t count = 0;
    while (at < end) {
        int letter = *at++;
        if (letter >= 0x80) letter = letter < 0xE0 && at < end ? (letter & 0x1F) << 6 | (*at++ & 0x3F) : 0;
        int byte = byte_of_letter(letter);
        if (byte < 0) {
            memcpy(bytes, spelling, *size);
            return true;
        }
        bytes[count++] = (char)byte;
    }
    *size = count;
    return false;
}

void vocabulary_spell(const Vocabulary *vocabulary, const Token *token, Buffer *spelling) {
    const char *bytes = vocabulary->bytes.data + token->offset;
    for (size_t i = 0; i < token->size; i++) {
        if (token->verbatim)
            buffer_putc(spelling, bytes[i]);
        else
            utf8_append(spelling, letter_of_byte((uint8_t)bytes[i]));
    }
}

const Token *vocabulary_token(const Vocabulary *vocabulary, int64_t id) {
    return id >= 0 && id < vocabulary->id_count && vocabulary->tokens[id].present ? &vocabulary->tokens[id]
                                                                                  : NULL;
}

bool vocabulary_set(Vocabulary *vocabulary, int64_t id, const char *spelling, size_t size) {
    size_t offset = vocabulary->bytes.size;
    if (id < 0 || id > MAX_TOKEN_ID || vocabulary_token(vocabulary, id) || offset + size > UINT32_MAX)
        return false;
    RESERVE(vocabulary->tokens, vocabulary->token_capacity, (size_t)id + 1);
    while (vocabulary->id_count <= id) vocabulary->tokens[vocabulary->id_count++] = (Token){0};

    buffer_append(&vocabulary->bytes, spelling, size);
    bool verbatim = unspell(spelling, &size, vocabulary->bytes.data + offset);
    buffer_truncate(&vocabulary->bytes, offset + size);
    vocabulary->tokens[id] = (Token){.offset = offset, .size = size, .present = true, .verbatim = verbatim};
    return true;
}

/* The slot that holds this token, or the empty one where it belongs. */
static VocabularySlot *find_slot(const Vocabulary *vocabulary, const char *bytes, size_t size, bool verbatim,
                                 uint32_t hash) {
    for (size_t i = hash;; i++) {
        VocabularySlot *slot = &vocabulary->slots[i & vocabulary->slot_mask];
        if (slot->id == NO_TOKEN) return slot;
        if (slot->hash != hash) continue;
        const Token *token = &vocabulary->tokens[slot->id];
        if (token->size == size && token->verbatim == verbatim &&
            memcmp(vocabulary->bytes.data + token->offset, bytes, size) == 0)
            return slot;
    }
}

bool vocabulary_index(Vocabulary *vocabulary, Error *error) {
    size_t slot_count = 2;
    while (slot_count < 2 * (size_t)vocabulary->id_count) slot_count *= 2;
    vocabulary->slot_mask = slot_count - 1;
    vocabulary->slots = xmalloc(slot_count * sizeof(VocabularySlot));
    for (size_t i = 0; i < slot_count; i++) vocabulary->slots[i] = (VocabularySlot){.id = NO_TOKEN};

    for (int32_t id = 0; id < vocabulary->id_count; id++) {
        const Token *token = &vocabulary->tokens[id];
        if (!token->present) continue;
        const char *bytes = vocabulary->bytes.data + token->offset;
        uint32_t hash = XXH3_64bits(bytes, token->size);
        VocabularySlot *slot = find_slot(vocabulary, bytes, token->size, token->verbatim, hash);
        if (slot->id != NO_TOKEN)
            return error_set(error, "model.vocab lists one token twice, as %d and %d", slot->id, id);
        *slot = (VocabularySlot){hash, id};
        vocabulary->model_count++;
    }
    return true;
}

int32_t vocabulary_find_bytes(const Vocabulary *vocabulary, const char *bytes, size_t size) {
    return find_slot(vocabulary, bytes, size, false, XXH3_64bits(bytes, size))->id;
}

int32_t vocabulary_find_spelling(const Vocabulary *vocabulary, const char *spelling, size_t size) {
    char small[256], *bytes = size <= sizeof small ? small : xmalloc(size);
    bool verbatim = unspell(spelling, &size, bytes);
    int32_t id = find_slot(vocabulary, bytes, size, verbatim, XXH3_64bits(bytes, size))->id;
    if (bytes != small) free(bytes);
    return id;
}

void vocabulary_free(Vocabulary *vocabulary) {
    free(vocabulary->tokens);
    free(vocabulary->slots);
    buffer_free(&vocabulary->bytes);
}
