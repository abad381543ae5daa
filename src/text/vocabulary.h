/* The tokens by id, and the BPE model's tokens by content. Internal to the tokenizer.
 *
 * Files spell each byte of a token as one printable character (GPT-2's alphabet). Tokens are kept here as
 * the bytes themselves, so that neither encoding nor decoding has to translate. */
#pragma once

#include "text/tokenizer.h"

enum { MAX_TOKEN_ID = (1 << 22) - 1 };

typedef struct {
    uint32_t offset, size; /* in Vocabulary.bytes */
    bool present;
    bool verbatim; /* spelled with a character outside the alphabet, so it stands for its own UTF-8 */
    bool special;
} Token;

typedef struct {
    uint32_t hash;
    int32_t id;
} VocabularySlot;

typedef struct {
    Token *tokens; /* [id_count] */
    size_t token_capacity;
    int32_t id_count;
    int32_t model_count; /* tokens of the BPE model: those that the find functions see */
    Buffer bytes;
    VocabularySlot *slots; /* [slot_mask + 1], open addressing */
    size_t slot_mask;
} Vocabulary;

/* Gives a free id its token. False if the id is taken or out of range. */
bool vocabulary_set(Vocabulary *vocabulary, int64_t id, const char *spelling, size_t size);

/* Makes the tokens set so far the model's. Fails if two are the same. */
bool vocabulary_index(Vocabulary *vocabulary, Error *error);
void vocabulary_free(Vocabulary *vocabulary);

int32_t vocabulary_find_bytes(const Vocabulary *vocabulary, const char *bytes, size_t size);
int32_t vocabulary_find_spelling(const Vocabulary *vocabulary, const char *spelling, size_t size);

const Token *vocabulary_token(const Vocabulary *vocabulary, int64_t id); /* NULL if the id has none */
void vocabulary_spell(const Vocabulary *vocabulary, const Token *token, Buffer *spelling);
