/* Byte-level BPE, read from a Hugging Face tokenizer.json, with the results of transformers.
 * A tokenizer never changes once open: any number of threads may use it at once. What it returns lives as
 * long as it does. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"
#include "base/error.h"

typedef struct Tokenizer Tokenizer;
typedef struct TokenCache TokenCache; /* token_cache.h */

enum { NO_TOKEN = -1 };

/* A zeroed list is empty. The owner frees `ids`. */
typedef struct {
    int32_t *ids;
    size_t count, capacity;
} TokenList;

/* Reads tokenizer.json and, where they exist, tokenizer_config.json, special_tokens_map.json,
 * added_tokens.json and config.json. A feature that is not supported is refused by name. */
Tokenizer *tokenizer_open(const char *folder, Error *error);
void tokenizer_close(Tokenizer *tokenizer);

/* Appends the ids of `text`, which may hold NULs. Added tokens in the text are always recognised;
 * `add_special_tokens` asks for what the post-processor puts around it, such as a BOS. Fails, leaving the
 * list as it was, if the text is not UTF-8. */
bool tokenizer_encode(const Tokenizer *tokenizer, const char *text, size_t size, bool add_special_tokens,
                      TokenList *tokens, Error *error);

/* Decides which added tokens are recognised, by who wrote them. The others are encoded as any text is. */
typedef struct {
    const uint8_t *trust; /* for each byte of the text */
    bool (*allows)(const void *context, int32_t id, uint8_t least_trust);
    const void *context;
} TokenGuard;

typedef struct {
    bool add_special_tokens;
    const TokenGuard *guard; /* NULL allows all */
    TokenCache *cache;       /* or NULL; the result is the same */
    const char *cache_salt;  /* with a cache: only texts with the same salt share its entries */
} EncodeOptions;

/* As tokenizer_encode. */
bool tokenizer_encode_with(const Tokenizer *tokenizer, const char *text, size_t size, EncodeOptions options,
                           TokenList *tokens, Error *error);

/* One more than the highest id. A model's embedding is often larger. */
int32_t tokenizer_size(const Tokenizer *tokenizer);

/* The most bytes of text that one token can stand for, or 0 if there is no such bound. A text longer than
 * this times a limit has more tokens than the limit, and can be refused without encoding it. */
size_t tokenizer_max_token_bytes(const Tokenizer *tokenizer);

/* The id of the one token, added or not, that stands for exactly `text`, such as "<think>"; or NO_TOKEN. */
int32_t tokenizer_find(const Tokenizer *tokenizer, const char *text);

/* The next three take any id. One that has no token is empty and not special. */

/* The bytes that a token decodes to, perhaps part of a character. No NUL follows them. */
const char *tokenizer_token_bytes(const Tokenizer *tokenizer, int32_t id, size_t *size);

/* Appends the token as the vocabulary spells it, such as "Ġthe": transformers' convert_ids_to_tokens. */
void tokenizer_token_string(const Tokenizer *tokenizer, int32_t id, Buffer *string);

/* Whether skip_special_tokens drops it. */
bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id);

/* A token that the configuration gives a role. transformers hands these to chat templates as variables. */
typedef struct {
    const char *role; /* "bos_token", "eos_token", "pad_token", "unk_token"... */
    const char *text;
    int32_t id;
} NamedToken;

const NamedToken *tokenizer_named_tokens(const Tokenizer *tokenizer, size_t *count);
int32_t tokenizer_named_id(const Tokenizer *tokenizer, const char *role); /* or NO_TOKEN */
