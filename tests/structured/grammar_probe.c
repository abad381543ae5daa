/* Asks a grammar about texts, which no request to a server can do: grammar_probe TOKENIZER_FOLDER
 *
 * Each line of the input is {"rule", "texts", "samples", "favoured"}. Its line of output has either a
 * "refusal", or "accepted", which says for each text whether masks allow its tokens and then the end, and
 * "samples", random outputs. Those draw evenly from each mask, or from its `favoured` tokens. */
#include <stdio.h>

#include "base/memory.h"
#include "base/mix.h"
#include "grammar/compiled.h"
#include "grammar/cursor.h"
#include "grammar/rule.h"

enum { LONGEST_SAMPLE = 400, SECONDS = 30 };

static Tokenizer *tokenizer;
static int32_t end_token;
static uint32_t *mask;
static uint64_t draws;

static Cursor *start(const Grammar *grammar) {
    static atomic_bool abandoned, compiling;
    return cursor_open(grammar, &abandoned, &compiling);
}

/* `token` is NO_TOKEN for the first mask. */
static void advance(Cursor *cursor, int32_t token) {
    Error error;
    if (cursor_advance(cursor, (Tokens){&token, token != NO_TOKEN}, (Tokens){0}, mask, &error)) return;
    fprintf(stderr, "%s\n", error.message);
    exit(EXIT_FAILURE);
}

static bool accepts(const Grammar *grammar, const json_t *text) {
    TokenList tokens = {0};
    Error error;
    CHECK(tokenizer_encode(tokenizer, json_string_value(text), json_string_length(text), false, &tokens,
                           &error));
    Cursor *cursor = start(grammar);
    advance(cursor, NO_TOKEN);
    size_t taken = 0;
    while (taken < tokens.count && has_token(mask, tokens.ids[taken])) advance(cursor, tokens.ids[taken++]);
    cursor_close(cursor);
    free(tokens.ids);
    return taken == tokens.count && has_token(mask, end_token);
}

/* An empty mask would be a dead end, which no grammar may have. */
static int32_t draw(const json_t *favoured) {
    int32_t chosen = NO_TOKEN;
    uint64_t seen = 0;
    for (size_t i = 0, count = mix64(draws++) % 3 ? 0 : json_array_size(favoured); i < count; i++) {
        int32_t token = (int32_t)json_integer_value(json_array_get(favoured, i));
        if (has_token(mask, token) && mix64(draws++) % ++seen == 0) chosen = token;
    }
    for (int32_t token = seen ? INT32_MAX : 0; token < tokenizer_size(tokenizer); token++)
        if (has_token(mask, token) && mix64(draws++) % ++seen == 0) chosen = token;
    CHECK(chosen != NO_TOKEN);
    return chosen;
}

/* Writes nothing if the output does not end soon. */
static void write_sample(JsonWriter *json, const Grammar *grammar, const json_t *favoured) {
    Cursor *cursor = start(grammar);
    Buffer text = {0};
    int32_t token = NO_TOKEN;
    for (int count = 0; count < LONGEST_SAMPLE && token != end_token; count++) {
        advance(cursor, token);
        token = draw(favoured);
        size_t size;
        const char *bytes = tokenizer_token_bytes(tokenizer, token, &size);
        if (token != end_token) buffer_append(&text, bytes, size);
    }
    if (token == end_token) json_write_text(json, NULL, buffer_text(&text), text.size);
    buffer_free(&text);
    cursor_close(cursor);
}

static void answer(GrammarCompiler *compiler, const json_t *question, JsonWriter *json) {
    char *text = rule_write(json_incref(json_object_get(question, "rule")));
    Grammar *grammar;
    Error error;
    bool ok = grammar_compile(compiler, text, (Effort){.seconds = SECONDS}, &grammar, &error);
    free(text);
    if (!ok) {
        json_write_string(json, "refusal", error.message);
        return;
    }
    const json_t *texts = json_object_get(question, "texts");
    json_begin_array(json, "accepted");
    for (size_t i = 0; i < json_array_size(texts); i++)
        json_write_bool(json, NULL, accepts(grammar, json_array_get(texts, i)));
    json_end_array(json);
    json_begin_array(json, "samples");
    for (json_int_t i = 0; i < json_integer_value(json_object_get(question, "samples")); i++)
        write_sample(json, grammar, json_object_get(question, "favoured"));
    json_end_array(json);
    grammar_free(grammar);
}

int main(int argc, char **argv) {
    Error error;
    CHECK(argc == 2 && (tokenizer = tokenizer_open(argv[1], &error)));
    end_token = tokenizer_named_id(tokenizer, "eos_token");
    mask = xcalloc(tokenizer_size(tokenizer) / 32 + 1, sizeof *mask);
    GrammarCompiler *compiler = grammar_compiler_open(tokenizer, tokenizer_size(tokenizer), &end_token, 1);
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t size; (size = getline(&line, &capacity, stdin)) > 0;) {
        json_t *question = json_read_text(line, size, &error);
        CHECK(question);
        Buffer out = {0};
        JsonWriter json = {.out = &out, .style.ensure_ascii = true};
        json_begin_object(&json, NULL);
        answer(compiler, question, &json);
        json_end_object(&json);
        puts(out.data);
        fflush(stdout);
        buffer_free(&out);
        json_decref(question);
    }
    free(line);
    free(mask);
    grammar_compiler_close(compiler);
    tokenizer_close(tokenizer);
    return 0;
}
