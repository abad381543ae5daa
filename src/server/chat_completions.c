/* POST /v1/chat/completions */
#include <string.h>

#include "server/chat_prompt.h"
#include "server/logprobs.h"
#include "server/openai.h"

static const char chunk_object[] = "chat.completion.chunk";

/* Calls are not parsed, so a request that expects them is refused instead of getting them as text. */
static bool check_tools(const Fields *fields) {
    const json_t *tools = field_value(fields, "tools"), *choice = field_value(fields, "tool_choice");
    if (tools && !json_array_size(tools))
        return refuse_field(fields->refusal, "tools",
                            "expected an array of at least one tool; or leave it out");
    if (choice ? json_is_string(choice) && strcmp(json_string_value(choice), "none") == 0 : !tools)
        return true;
    if (!tools)
        return refuse_field(fields->refusal, "tool_choice", "only \"none\" is allowed without `tools`");
    return refuse_field(fields->refusal, "tool_choice",
                        "this version does not parse tool calls; with \"none\" the model sees the tools and "
                        "its calls stay in `content`");
}

static void read_logprobs(Request *request, const Fields *fields) {
    int top = openai_read_top(request, fields, "top_logprobs", 0);
    if (field_bool(fields, "logprobs", false))
        request->logprobs = top;
    else if (top)
        refusal_set_field(fields->refusal, "top_logprobs", "it needs `logprobs` to be true");
}

static bool read_request(Request *request, const Fields *fields) {
    static const char *const unsupported[] = {"echo", "functions", "thinking_token_budget", NULL};
    fields_refuse_unsupported(fields, unsupported);
    read_logprobs(request, fields);
    request->return_prompt_text = field_bool(fields, "return_prompt_text", false);
    openai_read_fields(request, fields);
    Buffer prompt = {0};
    bool ok =
        fields_ok(fields) && check_tools(fields) &&
        chat_prompt_render(request->server, fields, request->server->exclude_tools_when_none, &prompt) &&
        request_add_text(request, fields, "messages", buffer_text(&prompt), prompt.size);
    buffer_free(&prompt);
    return ok;
}

/* Writes what the choice has not sent yet, as the `message` of a reply or the `delta` of a chunk. */
static void write_choice(JsonWriter *json, const Choice *choice) {
    bool whole = !choice->request->stream;
    json_begin_object(json, whole ? "message" : "delta");
    if (whole) json_write_string(json, "role", "assistant");
    json_write_text(json, "content", buffer_text(&choice->text) + choice->sent.text_bytes,
                    choice->text.size - choice->sent.text_bytes);
    if (whole) json_write_null(json, "reasoning");
    json_end_object(json);
    logprobs_write_chat(json, choice);
    openai_write_outcome(json, choice);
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
        write_choice(&json, &reply->choices[i]);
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

static void write_delta(const Reply *reply, Choice *choice, Buffer *out) {
    if (!choice->sent.anything) write_role(reply, choice, out);
    JsonWriter json = {.out = out};
    openai_begin_chunk(&json, reply, choice, chunk_object);
    write_choice(&json, choice);
    json_end_object(&json);
    json_end_array(&json);
    openai_end_chunk(&json, choice);
}

static void write_end(const Reply *reply, const Refusal *failure, Buffer *out) {
    openai_write_end(reply, failure, chunk_object, out);
}

const Format chat_format = {.id_prefix = "chatcmpl-",
                            .read = read_request,
                            .write_reply = write_reply,
                            .write_delta = write_delta,
                            .write_end = write_end};
