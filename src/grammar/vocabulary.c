#include "grammar/vocabulary.h"

#include <string.h>

#include "base/memory.h"
#include "base/utf8.h"

enum { MAX_TOKEN_BYTES = (1 << 24) - 1 };

typedef struct {
    const char *bytes;
    size_t size;
    int32_t id;
} Token;

static int compare_tokens(const void *left, const void *right) {
    const Token *a = left, *b = right;
    int order = memcmp(a->bytes, b->bytes, MIN(a->size, b->size));
    return order ? order : (a->size > b->size) - (a->size < b->size);
}

static bool is_plain(const Token *token) {
    int count = 0;
    for (size_t at = 0; at < token->size; count++) {
        uint32_t code;
        at += utf8_decode(token->bytes + at, token->size - at, &code);
        if (code < ' ' || code == '"' || code == '\\' || code == '<' || code == UTF8_REPLACEMENT)
            return false;
    }
    return count <= PLAIN_CHARACTERS;
}

/* A second token with the same bytes gets a last node of its own. */
static Trie build_trie(const Token *tokens, size_t count, size_t longest) {
    Trie trie = {0};
    uint32_t *path = xcalloc(longest + 1, sizeof *path);
    size_t depth = 0;
    for (size_t i = 0; i < count; i++) {
        const Token *token = &tokens[i];
        size_t shared = 0;
        while (shared < depth && shared + 1 < token->size &&
               token->bytes[shared] == tokens[i - 1].bytes[shared])
            shared++;
        while (depth > shared) trie.nodes[path[--depth]].end = trie.count;
        RESERVE(trie.nodes, trie.capacity, trie.count + token->size);
        for (; depth < token->size; depth++) {
            path[depth] = trie.count;
            trie.nodes[trie.count++] = (TrieNode){NO_TOKEN, 0, depth, (unsigned char)token->bytes[depth]};
        }
        trie.nodes[trie.count - 1].token = token->id;
    }
    while (depth) trie.nodes[path[--depth]].end = trie.count;
    free(path);
    return trie;
}

Vocabulary *vocabulary_open(const Tokenizer *tokenizer, int size, const int32_t *end_tokens, int end_count) {
    Vocabulary *vocabulary = xmalloc(sizeof *vocabulary);
    size_t words = CEIL_DIV((size_t)size, 32);
    *vocabulary = (Vocabulary){tokenizer,
                               size,
                               words,
                               .usable = xcalloc(words, sizeof(uint32_t)),
                               .ends = xcalloc(words, sizeof(uint32_t)),
                               .plain = xcalloc(words, sizeof(uint32_t))};
    for (int i = 0; i < end_count; i++) add_token(vocabulary->ends, end_tokens[i]);

    Token *tokens = xcalloc(size, sizeof *tokens);
    size_t count = 0;
    for (int32_t id = 0; id < size; id++) {
        Token token = {.id = id};
        token.bytes = tokenizer_token_bytes(tokenizer, id, &token.size);
        if (!token.size || token.size > MAX_TOKEN_BYTES || has_token(vocabulary->ends, id)) continue;
        add_token(vocabulary->usable, id);
        if (is_plain(&token)) add_token(vocabulary->plain, id);
        vocabulary->longest = MAX(vocabulary->longest, token.size);
        tokens[count++] = token;
    }
    qsort(tokens, count, sizeof *tokens, compare_tokens);
    vocabulary->all = build_trie(tokens, count, vocabulary->longest);
    size_t others = 0;
    for (size_t i = 0; i < count; i++)
        if (!has_token(vocabulary->plain, tokens[i].id)) tokens[others++] = tokens[i];
    vocabulary->others = build_trie(tokens, others, vocabulary->longest);
    free(tokens);
    return vocabulary;
}

void vocabulary_close(Vocabulary *vocabulary) {
    if (!vocabulary) return;
    free(vocabulary->usable);
    free(vocabulary->ends);
    free(vocabulary->plain);
    free(vocabulary->all.nodes);
    free(vocabulary->others.nodes);
    free(vocabulary);
}
