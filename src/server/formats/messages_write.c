/* Anthropic's replies, events and errors. */
#include <string.h>

#include "base/memory.h"
#include "chat/json_scan.h"
#include "server/formats/messages.h"
#include "server/formats/typed_event.h"

static const char *error_type(int status) {
    switch (status) {
    case 401: return "authentication_error";
    case 404: return "not_found_error";
    case 413: return "request_too_large";
    case 500: return "api_error";
    case 503: return "overloaded_error";
    default: return "invalid_request_error";
    }
}

static void write_error(JsonWriter *json, const Refusal *refusal) {
    Buffer message = {0};
    /* Claude Code reads these numbers. On the second sentence it asks for less output, if enough is left; on
     * the first it compacts its history. */
    size_t prompt = refusal->overflow.prompt, output = refusal->overflow.output,
           context = refusal->overflow.context;
    if (context)
        buffer_printf(&message, "prompt is too long: %zu tokens > %zu maximum. ", prompt + output, context);
    if (prompt < context)
        buffer_printf(&message, "input length and `max_tokens` exceed context limit: %zu + %zu > %zu. ",
                      prompt, output, context);
    buffer_puts(&message, refusal->error.message);
    json_begin_object(json, "error");
    json_write_string(json, "type", error_type(refusal->status));
    json_write_string(json, "message", message.data);
    json_end_object(json);
    buffer_free(&message);
}

void messages_write_refusal(const Refusal *refusal, Buffer *out) {
    JsonWriter json = {.out = out};
    json_begin_object(&json, NULL);
    json_write_string(&json, "type", "error");
    write_error(&json, refusal);
    json_end_object(&json);
}

/* It must be an object, which unfinished arguments are not. Whole ones go as written, so numbers keep their
 * digits. */
static void write_input(JsonWriter *json, const Block *call, bool whole) {
    const char *text = buffer_text(&call->text);
    bool is_object =
        whole && !call->cut && text[strspn(text, " \t\r\n")] == '{' && json_is_valid(text, call->text.size);
    json_write_raw(json, "input", is_object ? text : "{}");
}

/* Unless `whole`, the block as a stream opens it. Clients insist on a signature, which nothing here checks.
 */
static void write_block(JsonWriter *json, const char *key, const Reply *reply, const Block *block,
                        bool whole) {
    const char *text = buffer_text(&block->text);
    size_t size = whole ? block->text.size : 0;
    json_begin_object(json, key);
    if (block->kind == BLOCK_REASONING) {
        json_write_string(json, "type", "thinking");
        json_write_text(json, "thinking", text, size);
        json_write_string(json, "signature", whole ? reply->id : "");
    } else if (block->kind == BLOCK_TEXT) {
        json_write_string(json, "type", "text");
        json_write_text(json, "text", text, size);
    } else {
        char *id = xasprintf("toolu_%s", block->id);
        json_write_string(json, "type", "tool_use");
        json_write_string(json, "id", id);
        json_write_string(json, "name", block->name);
        write_input(json, block, whole);
        free(id);
    }
    json_end_object(json);
}

static void write_stop(JsonWriter *json, const Choice *choice) {
    bool wants_tools = choice_wants_tools(choice),
         by_string = choice->ending == ENDING_STOP_STRING && !wants_tools;
    json_write_string(json, "stop_reason",
                      choice->ending == ENDING_LENGTH ? "max_tokens"
                      : wants_tools                   ? "tool_use"
                      : by_string                     ? "stop_sequence"
                                                      : "end_turn");
    json_write_value(json, "stop_sequence",
                     by_string ? json_array_get(choice->request->stop_strings, choice->stop) : NULL);
}

/* The three counts of input add up to the prompt. */
static void write_usage(JsonWriter *json, const Choice *choice, size_t output_tokens) {
    json_begin_object(json, "usage");
    json_write_int(json, "input_tokens", (int64_t)choice->prompt->tokens.count - choice->cached_tokens);
    json_write_int(json, "cache_read_input_tokens", choice->cached_tokens);
    json_write_int(json, "cache_creation_input_tokens", 0);
    json_write_int(json, "output_tokens", (int64_t)output_tokens);
    json_end_object(json);
}

static void write_message(JsonWriter *json, const char *key, const Reply *reply, bool whole) {
    const Choice *choice = reply->choices;
    json_begin_object(json, key);
    json_write_string(json, "id", reply->id);
    json_write_string(json, "type", "message");
    json_write_string(json, "role", "assistant");
    json_write_string(json, "model", reply->request->server->names[0]);
    json_begin_array(json, "content");
    for (size_t i = 0; whole && i < choice->turn.count; i++)
        write_block(json, NULL, reply, &choice->turn.blocks[i], true);
    json_end_array(json);
    if (whole) {
        write_stop(json, choice);
    } else {
        json_write_null(json, "stop_reason");
        json_write_null(json, "stop_sequence");
    }
    write_usage(json, choice, whole ? choice->output.count : 0);
    json_end_object(json);
}

static void write_reply(const Reply *reply, Buffer *out) {
    write_message(&(JsonWriter){.out = out}, NULL, reply, true);
}

static JsonWriter begin_block_event(Buffer *out, const char *type, const TurnEvent *event) {
    JsonWriter json = typed_event_begin(out, type);
    json_write_int(&json, "index", (int64_t)event->block_index);
    return json;
}

static void write_piece(Buffer *out, const TurnEvent *event, const char *type, const char *key,
                        const char *text, size_t size) {
    JsonWriter json = begin_block_event(out, "content_block_delta", event);
    json_begin_object(&json, "delta");
    json_write_string(&json, "type", type);
    json_write_text(&json, key, text, size);
    json_end_object(&json);
    typed_event_end(&json);
}

static void write_step(const Reply *reply, const TurnEvent *event, Buffer *out) {
    static const struct {
        const char *type, *key;
    } deltas[] = {[BLOCK_REASONING] = {"thinking_delta", "thinking"},
                  [BLOCK_TEXT] = {"text_delta", "text"},
                  [BLOCK_CALL] = {"input_json_delta", "partial_json"}};
    BlockKind kind = event->block->kind;
    if (event->step == TURN_DELTA) {
        write_piece(out, event, deltas[kind].type, deltas[kind].key, event->text, event->size);
        return;
    }
    bool begins = event->step == TURN_BEGIN;
    if (!begins && kind == BLOCK_REASONING)
        write_piece(out, event, "signature_delta", "signature", reply->id, strlen(reply->id));
    JsonWriter json = begin_block_event(out, begins ? "content_block_start" : "content_block_stop", event);
    if (begins) write_block(&json, "content_block", reply, event->block, false);
    typed_event_end(&json);
}

/* message_start waits for the first token, since only then is the count of cached tokens known. */
static void write_delta(const Reply *reply, Choice *choice, Buffer *out) {
    if (!choice->sent.anything) {
        JsonWriter json = typed_event_begin(out, "message_start");
        write_message(&json, "message", reply, false);
        typed_event_end(&json);
    }
    for (TurnEvent event; turn_next(&choice->turn, &choice->sent.turn, &event);)
        write_step(reply, &event, out);
}

static void write_end(const Reply *reply, const Refusal *failure, Buffer *out) {
    JsonWriter json = typed_event_begin(out, failure ? "error" : "message_delta");
    if (failure) {
        write_error(&json, failure);
    } else {
        json_begin_object(&json, "delta");
        write_stop(&json, reply->choices);
        json_end_object(&json);
        write_usage(&json, reply->choices, reply->choices->output.count);
        typed_event_end(&json);
        json = typed_event_begin(out, "message_stop");
    }
    typed_event_end(&json);
}

static void write_ping(const Reply *reply, Buffer *out) {
    (void)reply;
    JsonWriter json = typed_event_begin(out, "ping");
    typed_event_end(&json);
}

const Format messages_format = {.id_prefix = "msg_",
                                .read = messages_read,
                                .write_reply = write_reply,
                                .write_delta = write_delta,
                                .write_end = write_end,
                                .write_ping = write_ping};
