/* A text goes through five steps, each working on the pieces that the one before left: raw added tokens,
 * normalization, normalized added tokens, the splits, BPE. */
#include "text/tokenizer.h"

#include <string.h>
#include <sys/stat.h>

#include "base/utf8.h"
#include "text/added_tokens.h"
#include "text/ascii.h"
#include "text/bpe.h"
#include "text/nfc.h"
#include "text/pipeline.h"
#include "text/token_cache.h"
#include "text/token_list.h"
#include "text/tokenizer_config.h"
#include "text/tokenizer_file.h"

enum { MAX_TEXT_BYTES = 1 << 29 }; /* NFC can triple it, and BPE counts positions in 31 bits */

struct Tokenizer {
    Vocabulary vocabulary;
    Bpe bpe;
    Pipeline pipeline;
    AddedTokens added;
    json_t *named_json; /* owns the strings of `named` */
    NamedToken *named;
    size_t named_count;
    size_t max_token_bytes;
};

static void read_named_tokens(Tokenizer *tokenizer, json_t *contents) {
    tokenizer->named_json = json_incref(contents);
    tokenizer->named = xcalloc(json_object_size(contents) + 1, sizeof(NamedToken));
    const char *role;
    json_t *content;
    json_object_foreach(contents, role, content) {
        const char *text = json_string_value(content);
        tokenizer->named[tokenizer->named_count++] =
            (NamedToken){role, text, added_tokens_find(&tokenizer->added, text)};
    }
}

static size_t bound_token_bytes(const Tokenizer *tokenizer) {
    if (tokenizer->bpe.drops_bytes || tokenizer->added.strips) return 0;
    for (int i = 0; i < tokenizer->pipeline.split_count; i++)
        if (tokenizer->pipeline.splits[i].drops_gaps) return 0;
    size_t longest = 0;
    for (int32_t id = 0; id < tokenizer->vocabulary.id_count; id++)
        longest = MAX(longest, tokenizer->vocabulary.tokens[id].size);
    /* An added token matches its spelling, which may take two bytes for each that it decodes to. */
    return longest * 2 * (tokenizer->pipeline.nfc ? NFC_MAX_SHRINK : 1);
}

static bool build(Tokenizer *tokenizer, const TokenizerFile *file, Error *error) {
    Vocabulary *vocabulary = &tokenizer->vocabulary;
    const json_t *model = json_object_get(file->root, "model");
    if (!pipeline_read(&tokenizer->pipeline, file->root, error)) return false;
    if (!vocabulary->id_count) return error_set(error, "model.vocab is missing or empty");
    if (!vocabulary_index(vocabulary, error) ||
        !bpe_init(&tokenizer->bpe, vocabulary, file->merges.data, file->merge_count, error) ||
        !added_tokens_read(&tokenizer->added, json_object_get(file->root, "added_tokens"),
                           tokenizer->pipeline.nfc, vocabulary, error))
        return false;
    if (tokenizer->bpe.drops_bytes && json_is_string(json_object_get(model, "unk_token")))
        return error_set(error, "the option 'unk_token' is not supported; expected a token for every byte");
    tokenizer->bpe.ignore_merges = json_is_true(json_object_get(model, "ignore_merges"));
    read_named_tokens(tokenizer, json_object_get(file->root, "named_tokens"));
    tokenizer->max_token_bytes = bound_token_bytes(tokenizer);
    return true;
}

static bool check_exists(const char *path, Error *error) {
    struct stat status;
    return lstat(path, &status) == 0 ||
           error_set(error, "cannot find %s; name a model that has this file with --tokenizer", path);
}

Tokenizer *tokenizer_open(const char *folder, Error *error) {
    Tokenizer *tokenizer = xcalloc(1, sizeof *tokenizer);
    TokenizerFile file = {0};
    char *path = xasprintf("%s/tokenizer.json", folder);
    bool ok = check_exists(path, error) && tokenizer_file_read(&file, path, &tokenizer->vocabulary, error) &&
              tokenizer_config_apply(file.root, folder, error) &&
              (build(tokenizer, &file, error) || error_wrap(error, "%s", path));
    tokenizer_file_free(&file);
    free(path);
    if (ok) return tokenizer;
    tokenizer_close(tokenizer);
    return NULL;
}

void tokenizer_close(Tokenizer *tokenizer) {
    if (!tokenizer) return;
    vocabulary_free(&tokenizer->vocabulary);
    bpe_free(&tokenizer->bpe);
    pipeline_free(&tokenizer->pipeline);
    added_tokens_free(&tokenizer->added);
    json_decref(tokenizer->named_json);
    free(tokenizer->named);
    free(tokenizer);
}

/* One call of tokenizer_encode. */
typedef struct {
    const Tokenizer *tokenizer;
    TokenList *tokens;
    const char *text;        /* all of it */
    const TokenGuard *guard; /* or NULL */
    TokenCache *cache;       /* or NULL */
    SegmentKey key;          /* of the latest segment */
    Buffer normalized, normalized_trust;
    PatternScratch *pattern_scratch;
    BpeScratch bpe_scratch;
    Error *error;
} Encoder;

typedef bool EncodeStep(Encoder *encoder, const char *text, size_t size);

static bool encode_from_split(Encoder *encoder, int index, const char *text, size_t size) {
    const Tokenizer *tokenizer = encoder->tokenizer;
    if (!size) return true;
    if (index == tokenizer->pipeline.split_count) {
        bpe_encode(&tokenizer->bpe, text, size, &encoder->bpe_scratch, encoder->tokens);
        return true;
    }
    const Split *split = &tokenizer->pipeline.splits[index];
    for (size_t at = 0, start, end; at < size; at = end) {
        if (!pattern_find(split->pattern, text, size, at, encoder->pattern_scratch, &start, &end,
                          encoder->error))
            return false;
        if (!split->drops_gaps && !encode_from_split(encoder, index + 1, text + at, start - at)) return false;
        if (!encode_from_split(encoder, index + 1, text + start, end - start)) return false;
    }
    return true;
}

/* The tokens of a segment depend on nothing but its bytes: not on the guard, nor on the text around it. */
static bool encode_segment(Encoder *encoder, const char *text, size_t size) {
    TokenCache *cache = encoder->cache;
    TokenList *tokens = encoder->tokens;
    if (!cache) return encode_from_split(encoder, 0, text, size);
    encoder->key = token_cache_next_key(cache, encoder->key, text, size);
    if (token_cache_find(cache, encoder->key, text, size, tokens)) return true;
    size_t first = tokens->count;
    if (!encode_from_split(encoder, 0, text, size)) return false;
    if (tokens->count > first)
        token_cache_add(cache, encoder->key, text, size, tokens->ids + first, tokens->count - first);
    return true;
}

/* Emits the added tokens of `trie`, and hands the text between them to `next`. */
static bool encode_added(Encoder *encoder, const Trie *trie, const TokenGuard *guard, const char *text,
                         size_t size, EncodeStep *next) {
    for (size_t at = 0, start, end; at < size; at = end) {
        int32_t id = added_tokens_next(&encoder->tokenizer->added, trie, guard, text, size, at, &start, &end);
        if (start > at && !next(encoder, text + at, start - at)) return false;
        if (id != NO_TOKEN) token_list_push(encoder->tokens, id);
    }
    return true;
}

static bool encode_normalizing(Encoder *encoder, const char *text, size_t size) {
    const Trie *trie = &encoder->tokenizer->added.normalized;
    bool is_guarded = encoder->guard && trie->count;
    TokenGuard guard = is_guarded ? *encoder->guard : (TokenGuard){0};
    if (is_guarded) guard.trust += text - encoder->text;
    if (encoder->tokenizer->pipeline.nfc) {
        buffer_truncate(&encoder->normalized, 0);
        buffer_truncate(&encoder->normalized_trust, 0);
        if (is_guarded)
            nfc_append_traced(&encoder->normalized, &encoder->normalized_trust, text, guard.trust, size);
        else
            nfc_append(&encoder->normalized, text, size);
        guard.trust = (const uint8_t *)encoder->normalized_trust.data;
        text = encoder->normalized.data;
        size = encoder->normalized.size;
    }
    return encode_added(encoder, trie, is_guarded ? &guard : NULL, text, size, encode_segment);
}

/* How many bytes at the start are UTF-8. */
static size_t utf8_valid_size(const char *text, size_t size) {
    size_t at = ascii_size(text, size);
    while (at < size) {
        uint32_t code;
        size_t length = utf8_decode(text + at, size - at, &code);
        if (utf8_is_broken(text + at, length, code)) break;
        at += length;
        at += ascii_size(text + at, size - at);
    }
    return at;
}

bool tokenizer_encode(const Tokenizer *tokenizer, const char *text, size_t size, bool add_special_tokens,
                      TokenList *tokens, Error *error) {
    EncodeOptions options = {.add_special_tokens = add_special_tokens};
    return tokenizer_encode_with(tokenizer, text, size, options, tokens, error);
}

bool tokenizer_encode_with(const Tokenizer *tokenizer, const char *text, size_t size, EncodeOptions options,
                           TokenList *tokens, Error *error) {
    if (size > MAX_TEXT_BYTES)
        return error_set(error, "the text has %zu bytes; expected at most %d", size, MAX_TEXT_BYTES);
    size_t valid = utf8_valid_size(text, size);
    if (valid < size) return error_set(error, "the text is not UTF-8 at byte %zu", valid);

    size_t count_before = tokens->count;
    const Pipeline *pipeline = &tokenizer->pipeline;
    Encoder encoder = {tokenizer,     tokens,        text,
                       options.guard, options.cache, .pattern_scratch = pattern_scratch_open(size),
                       .error = error};
    if (options.cache) encoder.key = token_cache_first_key(options.cache, options.cache_salt);
    if (options.add_special_tokens) token_list_append(tokens, pipeline->prefix.ids, pipeline->prefix.count);
    bool ok = encode_added(&encoder, &tokenizer->added.raw, options.guard, text, size, encode_normalizing);
    if (options.add_special_tokens) token_list_append(tokens, pipeline->suffix.ids, pipeline->suffix.count);
    if (!ok) tokens->count = count_before;
    buffer_free(&encoder.normalized);
    buffer_free(&encoder.normalized_trust);
    pattern_scratch_close(encoder.pattern_scratch);
    bpe_scratch_free(&encoder.bpe_scratch);
    return ok;
}

int32_t tokenizer_size(const Tokenizer *tokenizer) { return tokenizer->vocabulary.id_count; }

size_t tokenizer_max_token_bytes(const Tokenizer *tokenizer) { return tokenizer->max_token_bytes; }

int32_t tokenizer_find(const Tokenizer *tokenizer, const char *text) {
    int32_t id = added_tokens_find(&tokenizer->added, text);
    return id != NO_TOKEN ? id : vocabulary_find_bytes(&tokenizer->vocabulary, text, strlen(text));
}

const char *tokenizer_token_bytes(const Tokenizer *tokenizer, int32_t id, size_t *size) {
    const Token *token = vocabulary_token(&tokenizer->vocabulary, id);
    *size = token ? token->size : 0;
    return token ? tokenizer->vocabulary.bytes.data + token->offset : "";
}

void tokenizer_token_string(const Tokenizer *tokenizer, int32_t id, Buffer *string) {
    const Token *token = vocabulary_token(&tokenizer->vocabulary, id);
    if (token) vocabulary_spell(&tokenizer->vocabulary, token, string);
}

bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id) {
    const Token *token = vocabulary_token(&tokenizer->vocabulary, id);
    return token && token->special;
}

const NamedToken *tokenizer_named_tokens(const Tokenizer *tokenizer, size_t *count) {
    *count = tokenizer->named_count;
    return tokenizer->named;
}

int32_t tokenizer_named_id(const Tokenizer *tokenizer, const char *role) {
    for (size_t i = 0; i < tokenizer->named_count; i++)
        if (strcmp(tokenizer->named[i].role, role) == 0) return tokenizer->named[i].id;
    return NO_TOKEN;
}
