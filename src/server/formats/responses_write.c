/* The Responses format's replies, events and errors. */
#include <time.h>

#include "base/memory.h"
#include "chat/tools.h"
#include "server/formats/responses.h"
#include "server/formats/typed_event.h"

static const char overflow_code[] = "context_length_exceeded";

void responses_write_refusal(const Refusal *refusal, Buffer *out) {
    refusal_write_with_code(refusal, refusal->overflow.context ? overflow_code : NULL, out);
}

typedef enum { ITEM_REASONING, ITEM_MESSAGE, ITEM_FUNCTION, ITEM_CUSTOM } ItemKind;

static const struct {
    const char *type, *id_prefix;
    const char *text_key; /* in its part, or in the item if it has none; and in `done` */
    const char *delta_event, *done_event;
    const char *part_type; /* or NULL */
} ITEMS[] = {
    [ITEM_REASONING] = {"reasoning", "rs", "text", "response.reasoning_text.delta",
                        "response.reasoning_text.done", "reasoning_text"},
    [ITEM_MESSAGE] = {"message", "msg", "text", "response.output_text.delta", "response.output_text.done",
                      "output_text"},
    [ITEM_FUNCTION] = {"function_call", "fc", "arguments", "response.function_call_arguments.delta",
                       "response.function_call_arguments.done", NULL},
    [ITEM_CUSTOM] = {"custom_tool_call", "ctc", "input", "response.custom_tool_call_input.delta",
                     "response.custom_tool_call_input.done", NULL},
};

/* A block of the turn, as an item of the output. */
typedef struct {
    const Reply *reply;
    size_t index;
    const Block *block;
    ItemKind kind;
    const json_t *tool; /* as responses.h has it; NULL for a name that the request did not declare */
} Item;

static Item item_at(const Reply *reply, size_t index) {
    const Block *block = &reply->choices->turn.blocks[index];
    Item item = {reply, index, block, block->kind == BLOCK_TEXT ? ITEM_MESSAGE : ITEM_REASONING, NULL};
    if (block->kind != BLOCK_CALL) return item;
    item.tool = json_object_get(json_object_get(reply->request->remembered, "tools"), block->name);
    item.kind = json_is_true(json_object_get(item.tool, "custom")) ? ITEM_CUSTOM : ITEM_FUNCTION;
    return item;
}

static void write_id(JsonWriter *json, const char *key, const Item *item) {
    char *id = xasprintf("%s_%s_%zu", ITEMS[item->kind].id_prefix, item->reply->id, item->index);
    json_write_string(json, key, id);
    free(id);
}

static void write_text(JsonWriter *json, const char *key, const Item *item) {
    if (item->kind == ITEM_CUSTOM)
        tools_write_custom_input(json, key, item->block);
    else
        json_write_text(json, key, buffer_text(&item->block->text), item->block->text.size);
}

/* Unless `whole`, these two write what a stream opens with. */
static void write_part(JsonWriter *json, const char *key, const Item *item, bool whole) {
    json_begin_object(json, key);
    json_write_string(json, "type", ITEMS[item->kind].part_type);
    json_write_text(json, "text", buffer_text(&item->block->text), whole ? item->block->text.size : 0);
    if (item->kind == ITEM_MESSAGE) json_write_raw(json, "annotations", "[]");
    json_end_object(json);
}

static bool is_cut(const Item *item) {
    const Choice *choice = item->reply->choices;
    if (item->kind != ITEM_MESSAGE) return item->block->cut;
    return choice->ending == ENDING_LENGTH && item->index + 1 == choice->turn.count;
}

static void write_name(JsonWriter *json, const Item *item) {
    json_write_string(json, "name",
                      item->tool ? json_string_value(json_object_get(item->tool, "name"))
                                 : item->block->name);
}

static void write_call(JsonWriter *json, const Item *item, bool whole) {
    char *id = xasprintf("call_%s", item->block->id);
    json_write_string(json, "call_id", id);
    free(id);
    write_name(json, item);
    const json_t *space = json_object_get(item->tool, "namespace");
    if (space) json_write_value(json, "namespace", space);
    if (whole)
        write_text(json, ITEMS[item->kind].text_key, item);
    else
        json_write_string(json, ITEMS[item->kind].text_key, "");
}

static void write_item(JsonWriter *json, const char *key, const Item *item, bool whole) {
    json_begin_object(json, key);
    write_id(json, "id", item);
    json_write_string(json, "type", ITEMS[item->kind].type);
    json_write_string(json, "status", !whole ? "in_progress" : is_cut(item) ? "incomplete" : "completed");
    if (item->kind == ITEM_MESSAGE) json_write_string(json, "role", "assistant");
    if (item->kind == ITEM_REASONING) json_write_raw(json, "summary", "[]");
    if (ITEMS[item->kind].part_type) {
        json_begin_array(json, "content");
        if (whole) write_part(json, NULL, item, true);
        json_end_array(json);
    } else {
        write_call(json, item, whole);
    }
    json_end_object(json);
}

static void write_usage(JsonWriter *json, const Choice *choice) {
    int64_t input = (int64_t)choice->prompt->tokens.count, output = (int64_t)choice->output.count;
    json_begin_object(json, "usage");
    json_write_int(json, "input_tokens", input);
    json_begin_object(json, "input_tokens_details");
    json_write_int(json, "cached_tokens", choice->cached_tokens);
    json_write_int(json, "cache_write_tokens", 0);
    json_end_object(json);
    json_write_int(json, "output_tokens", output);
    json_begin_object(json, "output_tokens_details");
    json_write_int(json, "reasoning_tokens", choice->reasoning_tokens);
    json_end_object(json);
    json_write_int(json, "total_tokens", input + output);
    json_end_object(json);
}

static void write_failure(JsonWriter *json, const Refusal *failure) {
    if (!failure) {
        json_write_null(json, "error");
        return;
    }
    json_begin_object(json, "error");
    json_write_string(json, "code", failure->overflow.context ? overflow_code : "server_error");
    json_write_string(json, "message", failure->error.message);
    json_end_object(json);
}

/* It has output only if it is `finished`, which one with a `failure` is not. */
static void write_response(JsonWriter *json, const char *key, const Reply *reply, bool finished,
                           const Refusal *failure) {
    const Request *request = reply->request;
    bool limited = finished && reply->choices->ending == ENDING_LENGTH;
    json_begin_object(json, key);
    json_write_string(json, "id", reply->id);
    json_write_string(json, "object", "response");
    json_write_int(json, "created_at", reply->created);
    json_write_string(json, "model", request->server->names[0]);
    json_write_string(json, "status",
                      failure    ? "failed"
                      : limited  ? "incomplete"
                      : finished ? "completed"
                                 : "in_progress");
    write_failure(json, failure);
    json_write_raw(json, "incomplete_details", limited ? "{\"reason\":\"max_output_tokens\"}" : "null");
    json_begin_array(json, "output");
    for (size_t i = 0; finished && i < reply->choices->turn.count; i++) {
        Item item = item_at(reply, i);
        write_item(json, NULL, &item, true);
    }
    json_end_array(json);
    if (finished)
        write_usage(json, reply->choices);
    else
        json_write_null(json, "usage");
    json_write_bool(json, "store", false);
    json_write_float(json, "temperature", request->sampling.temperature);
    json_write_float(json, "top_p", request->sampling.top_p);
    json_t *echo = json_object_get(request->remembered, "echo");
    for (void *at = json_object_iter(echo); at; at = json_object_iter_next(echo, at))
        json_write_value(json, json_object_iter_key(at), json_object_iter_value(at));
    json_end_object(json);
}

static void write_reply(const Reply *reply, Buffer *out) {
    write_response(&(JsonWriter){.out = out}, NULL, reply, true, NULL);
}

static JsonWriter begin_event(Buffer *out, const char *type, const Reply *reply) {
    JsonWriter json = typed_event_begin(out, type);
    json_write_int(&json, "sequence_number", reply->choices->sent.events++);
    return json;
}

static void send_response(Buffer *out, const char *type, const Reply *reply, bool finished,
                          const Refusal *failure) {
    JsonWriter json = begin_event(out, type, reply);
    write_response(&json, "response", reply, finished, failure);
    typed_event_end(&json);
}

static void send_item(Buffer *out, const Item *item, bool whole) {
    JsonWriter json =
        begin_event(out, whole ? "response.output_item.done" : "response.output_item.added", item->reply);
    json_write_int(&json, "output_index", (int64_t)item->index);
    write_item(&json, "item", item, whole);
    typed_event_end(&json);
}

static JsonWriter begin_item_event(Buffer *out, const char *type, const Item *item) {
    JsonWriter json = begin_event(out, type, item->reply);
    write_id(&json, "item_id", item);
    json_write_int(&json, "output_index", (int64_t)item->index);
    if (ITEMS[item->kind].part_type) json_write_int(&json, "content_index", 0);
    return json;
}

static void send_part(Buffer *out, const Item *item, bool whole) {
    if (!ITEMS[item->kind].part_type) return;
    JsonWriter json =
        begin_item_event(out, whole ? "response.content_part.done" : "response.content_part.added", item);
    write_part(&json, "part", item, whole);
    typed_event_end(&json);
}

/* Sends the piece, or without one the item's whole text. */
static void send_text(Buffer *out, const char *type, const char *key, const Item *item,
                      const TurnEvent *piece) {
    JsonWriter json = begin_item_event(out, type, item);
    if (piece)
        json_write_text(&json, key, piece->text, piece->size);
    else
        write_text(&json, key, item);
    if (item->kind == ITEM_MESSAGE) json_write_raw(&json, "logprobs", "[]");
    if (item->kind == ITEM_FUNCTION && !piece) write_name(&json, item);
    typed_event_end(&json);
}

/* A custom tool's text comes in one piece, once its JSON can be decoded. */
static void send_step(Buffer *out, const Reply *reply, const TurnEvent *event) {
    Item item = item_at(reply, event->block_index);
    if (event->step == TURN_BEGIN) {
        send_item(out, &item, false);
        send_part(out, &item, false);
    } else if (event->step == TURN_END) {
        if (item.kind == ITEM_CUSTOM) send_text(out, ITEMS[item.kind].delta_event, "delta", &item, NULL);
        send_text(out, ITEMS[item.kind].done_event, ITEMS[item.kind].text_key, &item, NULL);
        send_part(out, &item, true);
        send_item(out, &item, true);
    } else if (item.kind != ITEM_CUSTOM) {
        send_text(out, ITEMS[item.kind].delta_event, "delta", &item, event);
    }
}

static void write_ping(const Reply *reply, Buffer *out) {
    if (!reply->choices->sent.events) send_response(out, "response.created", reply, false, NULL);
    send_response(out, "response.in_progress", reply, false, NULL);
}

static void write_delta(const Reply *reply, Choice *choice, Buffer *out) {
    if (!choice->sent.events) write_ping(reply, out);
    for (TurnEvent event; turn_next(&choice->turn, &choice->sent.turn, &event);)
        send_step(out, reply, &event);
}

static void write_end(const Reply *reply, const Refusal *failure, Buffer *out) {
    const char *type = failure                                   ? "response.failed"
                       : reply->choices->ending == ENDING_LENGTH ? "response.incomplete"
                                                                 : "response.completed";
    if (!reply->choices->sent.events) write_ping(reply, out);
    send_response(out, type, reply, !failure, failure);
}

/* Codex compacts its history on this event. After a 400 it would send the same again. */
static void write_overflow(const Request *request, const Refusal *refusal, Buffer *out) {
    Reply reply = {.request = request, .id = "resp_refused", .created = time(NULL), .choices = &(Choice){0}};
    write_ping(&reply, out);
    send_response(out, "response.failed", &reply, false, refusal);
}

const Format responses_format = {.id_prefix = "resp_",
                                 .read = responses_read,
                                 .write_reply = write_reply,
                                 .write_delta = write_delta,
                                 .write_end = write_end,
                                 .write_ping = write_ping,
                                 .write_overflow = write_overflow};
