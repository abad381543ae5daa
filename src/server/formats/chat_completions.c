/* POST /v1/chat/completions */
#include <stdio.h>

#include "chat/tools.h"
#include "server/formats/chat_request.h"
#include "server/formats/logprobs.h"
#include "server/formats/openai.h"

static const char chunk_object[] = "chat.completion.chunk";

static void read_logprobs(Request *request, const Fields *fields) {
    int top = openai_read_top(request, fields, "top_logprobs", 0);
    if (field_bool(fields, "logprobs", false))
        request->logprobs = top;
    else if (top)
        refusal_set_field(fields->refusal, "top_logprobs", "it needs `logprobs` to be true");
}

static bool read_request(Request *request, const Fields *fields) {
    static const char *const unsupported[] = {"echo",       "functions",          "audio",
                                              "mm_payload", "web_search_options", NULL};
    fields_refuse_unsupported(fields, unsupported);
    if (json_is_object(field_value(fields, "function_call")))
        refusal_set_field(fields->refusal, "function_call", "use `tools` and `tool_choice` in its place");
    read_logprobs(request, fields);
    request->return_prompt_text = field_bool(fields, "return_prompt_text", false);
    openai_read_fields(request, fields);
    return chat_request_read(request, fields);
}

/* Clients read one name or the other. */
static void write_reasoning(JsonWriter *json, const char *text, size_t size) {
    json_write_text(json, "reasoning", text, size);
    json_write_text(json, "reasoning_content", text, size);
}

static bool is_custom(const Choice *choice, const Block *block) {
    return block->kind == BLOCK_CALL && tools_call_is_custom(choice->request->parsing.tools, block);
}

/* The members of a call, or of a piece of one. The first piece names it. A custom tool's call is one piece.
 */
static void write_call(JsonWriter *json, const Choice *choice, const Block *call, bool first,
                       const char *arguments, size_t size) {
    bool custom = first && is_custom(choice, call);
    const char *type = custom ? "custom" : "function";
    if (first) {
        char id[sizeof "call_" + sizeof call->id];
        (void)snprintf(id, sizeof id, "call_%s", call->id);
        json_write_string(json, "id", id);
        json_write_string(json, "type", type);
    }
    json_begin_object(json, type);
    if (first) json_write_string(json, "name", call->name);
    if (custom)
        tools_write_custom_input(json, "input", call);
    else
        json_write_text(json, "arguments", arguments, size);
    json_end_object(json);
}

static void write_calls(JsonWriter *json, const Choice *choice) {
    const Turn *turn = &choice->turn;
    json_begin_array(json, "tool_calls");
    for (const Block *block = turn->blocks; block < turn->blocks + turn->count; block++) {
        if (block->kind != BLOCK_CALL) continue;
        json_begin_object(json, NULL);
        write_call(json, choice, block, true, buffer_text(&block->text), block->text.size);
        json_end_object(json);
    }
    json_end_array(json);
}

static void write_message(JsonWriter *json, const Choice *choice) {
    const Turn *turn = &choice->turn;
    Buffer text = {0}, reasoning = {0};
    turn_join(turn, BLOCK_TEXT, &text);
    turn_join(turn, BLOCK_REASONING, &reasoning);
    json_begin_object(json, "message");
    json_write_string(json, "role", "assistant");
    if (text.size || !turn->count)
        json_write_text(json, "content", buffer_text(&text), text.size);
    else
        json_write_null(json, "content");
    if (reasoning.size)
        write_reasoning(json, reasoning.data, reasoning.size);
    else
        json_write_null(json, "reasoning");
    if (turn->call_count) write_calls(json, choice);
    json_end_object(json);
    buffer_free(&text);
    buffer_free(&reasoning);
}

static void write_prompt(JsonWriter *json, const Choice *choice) {
    const Buffer *text = &choice->prompt->text;
    openai_write_prompt_ids(json, choice);
    if (choice->request->return_prompt_text)
        json_write_text(json, "prompt_text", buffer_text(text), text->size);
}

static void write_reply(const Reply *reply, Buffer *out) {
    JsonWriter json = {.out = out};
    openai_begin_reply(&json, reply, "chat.completion");
    json_begin_array(&json, "choices");
    for (int i = 0; i < reply->choice_count; i++) {
        json_begin_object(&json, NULL);
        json_write_int(&json, "index", i);
        write_message(&json, &reply->choices[i]);
        logprobs_write_chat(&json, &reply->choices[i]);
        openai_write_outcome(&json, &reply->choices[i]);
        json_end_object(&json);
    }
    json_end_array(&json);
    openai_write_usage(&json, reply);
    json_write_null(&json, "system_fingerprint");
    logprobs_write_prompt(&json, reply->choices);
    write_prompt(&json, reply->choices);
    json_end_object(&json);
}

/* It goes out with the first token, not before: benchmarks time the first chunk that has a choice. */
static void write_role(const Reply *reply, const Choice *choice, Buffer *out) {
    JsonWriter json = {.out = out};
    openai_begin_chunk(&json, reply, choice, chunk_object);
    json_begin_object(&json, "delta");
    json_write_string(&json, "role", "assistant");
    json_write_string(&json, "content", "");
    json_end_object(&json);
    json_write_null(&json, "logprobs");
    json_write_null(&json, "finish_reason");
    json_end_object(&json);
    json_end_array(&json);
    write_prompt(&json, choice);
    openai_end_chunk(&json, choice);
}

/* What a chunk holds of one block. */
typedef struct {
    const Block *block; /* NULL for nothing */
    bool first;
    const char *text;
    size_t size;
} Piece;

static void write_piece(JsonWriter *json, const Choice *choice, const Piece *piece) {
    if (piece->block->kind == BLOCK_TEXT) json_write_text(json, "content", piece->text, piece->size);
    if (piece->block->kind == BLOCK_REASONING) write_reasoning(json, piece->text, piece->size);
    if (piece->block->kind != BLOCK_CALL) return;
    json_begin_array(json, "tool_calls");
    json_begin_object(json, NULL);
    json_write_int(json, "index", piece->block->index);
    write_call(json, choice, piece->block, piece->first, piece->text, piece->size);
    json_end_object(json);
    json_end_array(json);
}

/* The last chunk for these tokens has their logprobs and the outcome. */
static void write_chunk(const Reply *reply, const Choice *choice, const Piece *piece, bool last,
                        Buffer *out) {
    const ParserOptions *parsing = &choice->request->parsing;
    JsonWriter json = {.out = out};
    openai_begin_chunk(&json, reply, choice, chunk_object);
    json_begin_object(&json, "delta");
    if (piece->block) write_piece(&json, choice, piece);
    /* Beside thinking or calls, clients would take an empty text for the answer's start. */
    if (!piece->block && !parsing->thinking && !parsing->tools) json_write_string(&json, "content", "");
    json_end_object(&json);
    if (last) {
        logprobs_write_chat(&json, choice);
        openai_write_outcome(&json, choice);
    } else {
        json_write_null(&json, "logprobs");
        json_write_null(&json, "finish_reason");
    }
    json_end_object(&json);
    json_end_array(&json);
    openai_end_chunk(&json, choice);
}

/* Each block gets a chunk of its own, since many clients look for only one kind in a delta. */
static void write_delta(const Reply *reply, Choice *choice, Buffer *out) {
    if (!choice->sent.anything) write_role(reply, choice, out);
    Piece piece = {0};
    for (TurnEvent event; turn_next(&choice->turn, &choice->sent.turn, &event);) {
        bool custom = is_custom(choice, event.block);
        if (custom != (event.step == TURN_END)) continue;
        if (event.block != piece.block) {
            if (piece.block) write_chunk(reply, choice, &piece, false, out);
            piece = (Piece){.block = event.block, .first = custom || event.step == TURN_BEGIN};
        }
        piece.text = event.text;
        piece.size = event.size;
    }
    write_chunk(reply, choice, &piece, true, out);
}

static void write_end(const Reply *reply, const Refusal *failure, Buffer *out) {
    openai_write_end(reply, failure, chunk_object, out);
}

const Format chat_format = {.id_prefix = "chatcmpl-",
                            .read = read_request,
                            .write_reply = write_reply,
                            .write_delta = write_delta,
                            .write_end = write_end};
