#include "server/formats/logprobs.h"

#include <math.h>
#include <stdio.h>

#include "base/memory.h"
#include "text/detokenizer.h"

typedef struct {
    JsonWriter *json;
    const Request *request;
    Buffer text; /* of the token that was spelled last */
} Writer;

/* One position: the token that is there, and the likeliest ones. */
typedef struct {
    TokenLogprob score;
    const TopLogprob *top;
    int top_count;
} Row;

static Row row_at(const ScoreList *list, size_t index, int top_count) {
    return (Row){list->scores[index], list->top + index * list->top_count, MIN(top_count, list->top_count)};
}

static void spell(Writer *writer, int32_t token) {
    const Tokenizer *tokenizer = writer->request->server->tokenizer;
    buffer_truncate(&writer->text, 0);
    if (tokenizer && !writer->request->tokens_as_ids)
        detokenize_all(tokenizer, &token, 1, &writer->text);
    else
        buffer_printf(&writer->text, "token_id:%d", token);
}

static void write_token(Writer *writer, const char *key, int32_t token) {
    spell(writer, token);
    json_write_text(writer->json, key, buffer_text(&writer->text), writer->text.size);
}

/* JSON has no minus infinity. NaN stays visible, as null. */
static void write_logprob(Writer *writer, const char *key, float logprob) {
    json_write_float(writer->json, key, logprob < -9999 ? -9999 : logprob);
}

/* Tokens can share a text, as all parts of characters do. The likeliest comes first and keeps the key. */
static void write_top_entry(Writer *writer, json_t *seen, int32_t token, float logprob) {
    spell(writer, token);
    const char *text = buffer_text(&writer->text);
    if (json_object_getn(seen, text, writer->text.size)) return;
    json_object_setn_new_nocheck(seen, text, writer->text.size, json_null());
    json_write_key(writer->json, text, writer->text.size);
    write_logprob(writer, NULL, logprob);
}

static void write_top_map(Writer *writer, Row row) {
    json_t *seen = json_object();
    json_begin_object(writer->json, NULL);
    for (int i = 0; i < row.top_count; i++)
        write_top_entry(writer, seen, row.top[i].token, row.top[i].logprob);
    write_top_entry(writer, seen, row.score.token, row.score.logprob);
    json_end_object(writer->json);
    json_decref(seen);
}

static size_t count_characters(const Buffer *text) {
    size_t count = 0;
    for (size_t i = 0; i < text->size; i++) count += (text->data[i] & 0xC0) != 0x80;
    return count;
}

/* Positions count from the prompt's start. Its first token has no score, which NaN stands for. */
static Row completion_row(const Choice *choice, size_t position) {
    const TokenList *prompt = &choice->prompt->tokens;
    int top = choice->request->logprobs;
    if (position == 0) return (Row){.score = {.token = prompt->ids[0], .logprob = NAN}};
    if (position < prompt->count) return row_at(&choice->prompt_scores, position - 1, top);
    return row_at(&choice->output, position - prompt->count, top);
}

size_t logprobs_write_completion(JsonWriter *json, const Choice *choice) {
    if (choice->request->logprobs == NO_LOGPROBS) {
        json_write_null(json, "logprobs");
        return 0;
    }
    Writer writer = {.json = json, .request = choice->request};
    size_t prompt_count = choice->prompt->tokens.count, end = prompt_count + choice->output.count;
    size_t start = choice->request->echo && !choice->sent.anything ? 0 : prompt_count + choice->sent.tokens;
    size_t offset = choice->sent.characters;

    json_begin_object(json, "logprobs");
    json_begin_array(json, "tokens");
    for (size_t at = start; at < end; at++)
        write_token(&writer, NULL, completion_row(choice, at).score.token);
    json_end_array(json);
    json_begin_array(json, "token_logprobs");
    for (size_t at = start; at < end; at++)
        write_logprob(&writer, NULL, completion_row(choice, at).score.logprob);
    json_end_array(json);
    json_begin_array(json, "top_logprobs");
    if (start == 0) json_write_null(json, NULL);
    for (size_t at = MAX(start, 1); at < end; at++) write_top_map(&writer, completion_row(choice, at));
    json_end_array(json);
    json_begin_array(json, "text_offset");
    for (size_t at = start; at < end; at++) {
        json_write_int(json, NULL, (int64_t)offset);
        spell(&writer, completion_row(choice, at).score.token);
        offset += count_characters(&writer.text);
    }
    json_end_array(json);
    json_end_object(json);
    buffer_free(&writer.text);
    return offset;
}

/* Leaves the object open. `bytes` are the token's own, so that clients can join the parts of a character. */
static void begin_chat_entry(Writer *writer, int32_t token, float logprob) {
    json_begin_object(writer->json, NULL);
    write_token(writer, "token", token);
    write_logprob(writer, "logprob", logprob);
    size_t size;
    const char *bytes = tokenizer_token_bytes(writer->request->server->tokenizer, token, &size);
    json_begin_array(writer->json, "bytes");
    for (size_t i = 0; i < size; i++) json_write_int(writer->json, NULL, (unsigned char)bytes[i]);
    json_end_array(writer->json);
}

void logprobs_write_chat(JsonWriter *json, const Choice *choice) {
    if (choice->request->logprobs == NO_LOGPROBS) {
        json_write_null(json, "logprobs");
        return;
    }
    Writer writer = {.json = json, .request = choice->request};
    json_begin_object(json, "logprobs");
    json_begin_array(json, "content");
    for (size_t at = choice->sent.tokens; at < choice->output.count; at++) {
        Row row = row_at(&choice->output, at, choice->request->logprobs);
        begin_chat_entry(&writer, row.score.token, row.score.logprob);
        json_begin_array(json, "top_logprobs");
        for (int i = 0; i < row.top_count; i++) {
            begin_chat_entry(&writer, row.top[i].token, row.top[i].logprob);
            json_end_object(json);
        }
        json_end_array(json);
        json_end_object(json);
    }
    json_end_array(json);
    json_end_object(json);
    buffer_free(&writer.text);
}

static void write_ranked(Writer *writer, TokenLogprob score) {
    char key[16];
    snprintf(key, sizeof key, "%d", score.token);
    json_begin_object(writer->json, key);
    write_logprob(writer, "logprob", score.logprob);
    json_write_int(writer->json, "rank", score.rank);
    write_token(writer, "decoded_token", score.token);
    json_end_object(writer->json);
}

void logprobs_write_prompt(JsonWriter *json, const Choice *choice) {
    if (choice->request->prompt_logprobs == NO_LOGPROBS) {
        json_write_null(json, "prompt_logprobs");
        return;
    }
    Writer writer = {.json = json, .request = choice->request};
    json_begin_array(json, "prompt_logprobs");
    json_write_null(json, NULL);
    for (size_t at = 0; at < choice->prompt_scores.count; at++) {
        Row row = row_at(&choice->prompt_scores, at, choice->request->prompt_logprobs);
        json_begin_object(json, NULL);
        write_ranked(&writer, row.score); /* first, where clients of vLLM look for it */
        for (int i = 0; i < row.top_count; i++)
            if (row.top[i].token != row.score.token)
                write_ranked(&writer, (TokenLogprob){row.top[i].token, row.top[i].logprob, i + 1});
        json_end_object(json);
    }
    json_end_array(json);
    buffer_free(&writer.text);
}
