/* A rule, as JSON: it is compiled, and then followed along random tokens. No mask may be empty, since the
 * vocabulary has every byte, and a schema's output must be JSON. NIBBLE_FUZZ_MODEL names a folder with a
 * tokenizer. */
#include <xxhash.h>

#include "base/mix.h"
#include "fuzz.h"
#include "grammar/compiled.h"
#include "grammar/cursor.h"
#include "grammar/rule.h"

enum { MOST_TOKENS = 100 };

static Tokenizer *tokenizer;
static int32_t end_token;

static int32_t draw(const uint32_t *mask, uint64_t *random) {
    static const char enders[] = "\"]}";
    char ender = enders[mix64((*random)++) % 3];
    if (has_token(mask, ender) && mix64((*random)++) % 2) return ender;
    int32_t chosen = NO_TOKEN;
    uint64_t seen = 0;
    for (int32_t token = 0; token < tokenizer_size(tokenizer); token++)
        if (has_token(mask, token) && mix64((*random)++) % ++seen == 0) chosen = token;
    return chosen;
}

static void follow(const Grammar *grammar, bool is_schema, bool names_tokens, uint64_t random) {
    static atomic_bool abandoned, compiling;
    Cursor *cursor = cursor_open(grammar, &abandoned, &compiling);
    uint32_t *mask = xcalloc(grammar_compiled(grammar)->vocabulary->mask_words, sizeof *mask);
    Buffer text = {0};
    Error error;
    int32_t token = NO_TOKEN;
    for (int count = 0; count < MOST_TOKENS && token != end_token; count++) {
        if (!cursor_advance(cursor, (Tokens){&token, count > 0}, (Tokens){0}, mask, &error)) break;
        token = draw(mask, &random);
        CHECK(token != NO_TOKEN || names_tokens); /* the one that it names may be the end token */
        if (token == NO_TOKEN) break;
        size_t size;
        const char *bytes = tokenizer_token_bytes(tokenizer, token, &size);
        if (token != end_token) buffer_append(&text, bytes, size);
    }
    if (token == end_token && is_schema && !strstr(buffer_text(&text), "\\u0000")) CHECK(is_json(&text));
    buffer_free(&text);
    free(mask);
    cursor_close(cursor);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    Error error;
    if (!tokenizer) {
        const char *folder = getenv("NIBBLE_FUZZ_MODEL");
        CHECK(folder && (tokenizer = tokenizer_open(folder, &error)));
        end_token = tokenizer_named_id(tokenizer, "eos_token");
    }
    json_t *rule = read_json(data, size);
    if (!rule || !rule_check(rule, &error)) {
        json_decref(rule);
        return 0;
    }
    bool is_schema =
        json_is_word(json_object_get(rule, "type"), "json_schema") && !json_object_get(rule, "style");
    char *text = rule_write(rule_of_client(rule));
    GrammarCompiler *compiler = grammar_compiler_open(tokenizer, tokenizer_size(tokenizer), &end_token, 1);
    Grammar *grammar;
    if (grammar_compile(compiler, text, (Effort){.seconds = 0.5}, &grammar, &error))
        follow(grammar, is_schema, strcasestr(text, "token") || strchr(text, '<'), XXH3_64bits(data, size));
    grammar_free(grammar);
    grammar_compiler_close(compiler);
    free(text);
    return 0;
}
