/* The tokenizer's files, encoding and decoding. The input is a JSON object of the files, and of "text". */
#include "fuzz.h"
#include "text/detokenizer.h"

static void check_text(const Tokenizer *tokenizer, const char *text, size_t size, bool special) {
    TokenList tokens = {0};
    Error error;
    if (tokenizer_encode(tokenizer, text, size, special, &tokens, &error)) {
        Buffer whole = {0}, streamed = {0}, spelled = {0};
        Detokenizer detokenizer = {.tokenizer = tokenizer, .skip_special_tokens = special};
        detokenize_all(tokenizer, tokens.ids, tokens.count, &whole);
        for (size_t i = 0; i < tokens.count; i++) {
            /* As in transformers, the post-processor may name any id. */
            CHECK(tokens.ids[i] >= 0 && (special || tokens.ids[i] < tokenizer_size(tokenizer)));
            detokenizer_push(&detokenizer, tokens.ids[i], &streamed);
            tokenizer_token_string(tokenizer, tokens.ids[i], &spelled);
        }
        detokenizer_finish(&detokenizer, &streamed);
        CHECK(is_utf8(whole.data, whole.size) && is_utf8(streamed.data, streamed.size));
        CHECK(special || are_equal(&whole, &streamed));
        buffer_free(&whole);
        buffer_free(&streamed);
        buffer_free(&spelled);
    }
    free(tokens.ids);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const char *const names[] = {
        "tokenizer.json",    "tokenizer_config.json", "special_tokens_map.json",
        "added_tokens.json", "config.json",           NULL};
    json_t *files = read_json(data, size);
    if (!files) return 0;
    scratch_fill(files, names);
    Error error;
    Tokenizer *tokenizer = tokenizer_open(scratch_folder(), &error);
    const json_t *text = json_object_get(files, "text");
    if (tokenizer && json_string_length(text)) {
        check_text(tokenizer, json_string_value(text), json_string_length(text), true);
        /* Perhaps cut inside a character. */
        check_text(tokenizer, json_string_value(text), json_string_length(text) / 2, false);
    }
    if (tokenizer) tokenizer_close(tokenizer);
    json_decref(files);
    return 0;
}
