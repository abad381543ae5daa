#include "server/formats/tokenize.h"

#include "base/memory.h"
#include "server/formats/chat_prompt.h"
#include "text/detokenizer.h"

static bool check_tokenizer(const ServerOptions *server, const Fields *fields) {
    return server->tokenizer ||
           refuse(fields->refusal, 400, NULL, "This server has no tokenizer; start it with --tokenizer.");
}

static bool encode_prompt(const ServerOptions *server, const Fields *fields, bool add_special_tokens,
                          TokenList *tokens) {
    const json_t *prompt = field_value(fields, "prompt");
    if (!json_is_string(prompt))
        return refuse_field(fields->refusal, "prompt",
                            "expected a string, or `messages` in its place, found %s",
                            json_type_name(prompt));
    Error error;
    return tokenizer_encode(server->tokenizer, json_string_value(prompt), json_string_length(prompt),
                            add_special_tokens, tokens, &error) ||
           refuse_field(fields->refusal, "prompt", "%s", error.message);
}

static void write_strings(JsonWriter *json, const Tokenizer *tokenizer, const TokenList *tokens) {
    Buffer string = {0};
    json_begin_array(json, "token_strs");
    for (size_t i = 0; i < tokens->count; i++) {
        buffer_truncate(&string, 0);
        tokenizer_token_string(tokenizer, tokens->ids[i], &string);
        json_write_text(json, NULL, buffer_text(&string), string.size);
    }
    json_end_array(json);
    buffer_free(&string);
}

static void write_tokens(const ServerOptions *server, const TokenList *tokens, bool with_strings,
                         Buffer *out) {
    JsonWriter json = {.out = out};
    json_begin_object(&json, NULL);
    json_write_int(&json, "count", (int64_t)tokens->count);
    json_write_int(&json, "max_model_len", server->max_len);
    json_begin_array(&json, "tokens");
    for (size_t i = 0; i < tokens->count; i++) json_write_int(&json, NULL, tokens->ids[i]);
    json_end_array(&json);
    if (with_strings)
        write_strings(&json, server->tokenizer, tokens);
    else
        json_write_null(&json, "token_strs");
    json_end_object(&json);
}

bool tokenize_answer(const ServerOptions *server, const Fields *fields, Buffer *out) {
    bool is_chat = field_value(fields, "messages") && !field_value(fields, "prompt");
    bool add_special_tokens = field_bool(fields, "add_special_tokens", !is_chat);
    bool with_strings = field_bool(fields, "return_token_strs", false);
    TokenList tokens = {0};
    bool ok = fields_ok(fields) && check_tokenizer(server, fields) &&
              (is_chat ? chat_prompt_encode : encode_prompt)(server, fields, add_special_tokens, &tokens);
    if (ok) write_tokens(server, &tokens, with_strings, out);
    free(tokens.ids);
    return ok;
}

bool detokenize_answer(const ServerOptions *server, const Fields *fields, Buffer *out) {
    if (!check_tokenizer(server, fields)) return false;
    TokenList tokens = {0};
    int vocab = MAX(server->vocab, tokenizer_size(server->tokenizer));
    bool ok = fields_read_tokens(fields, "tokens", field_value(fields, "tokens"), vocab, &tokens);
    if (ok) {
        Buffer text = {0};
        detokenize_all(server->tokenizer, tokens.ids, tokens.count, &text);
        JsonWriter json = {.out = out};
        json_begin_object(&json, NULL);
        json_write_text(&json, "prompt", buffer_text(&text), text.size);
        json_end_object(&json);
        buffer_free(&text);
    }
    free(tokens.ids);
    return ok;
}
