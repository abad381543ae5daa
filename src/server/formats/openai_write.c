#include "server/formats/openai.h"

void openai_begin_reply(JsonWriter *json, const Reply *reply, const char *object) {
    json_begin_object(json, NULL);
    json_write_string(json, "id", reply->id);
    json_write_string(json, "object", object);
    json_write_int(json, "created", reply->created);
    json_write_string(json, "model", reply->request->server->names[0]);
}

static void write_usage(JsonWriter *json, const Choice *choices, int count) {
    Usage usage = choices_usage(choices, count);
    json_begin_object(json, "usage");
    json_write_int(json, "prompt_tokens", usage.prompt);
    json_write_int(json, "completion_tokens", usage.output);
    json_write_int(json, "total_tokens", usage.prompt + usage.output);
    json_begin_object(json, "prompt_tokens_details");
    json_write_int(json, "cached_tokens", usage.cached);
    json_end_object(json);
    if (choices->request->parsing.thinking) {
        json_begin_object(json, "completion_tokens_details");
        json_write_int(json, "reasoning_tokens", usage.reasoning);
        json_end_object(json);
    }
    json_end_object(json);
}

void openai_write_usage(JsonWriter *json, const Reply *reply) {
    write_usage(json, reply->choices, reply->choice_count);
}

static void begin_event(JsonWriter *json, const Reply *reply, const char *object) {
    buffer_puts(json->out, "data: ");
    openai_begin_reply(json, reply, object);
}

static void end_event(JsonWriter *json) {
    json_end_object(json);
    buffer_puts(json->out, "\n\n");
}

void openai_begin_chunk(JsonWriter *json, const Reply *reply, const Choice *choice, const char *object) {
    begin_event(json, reply, object);
    json_begin_array(json, "choices");
    json_begin_object(json, NULL);
    json_write_int(json, "index", choice->index);
}

void openai_end_chunk(JsonWriter *json, const Choice *choice) {
    if (choice->request->usage_in_every_chunk) write_usage(json, choice, 1);
    end_event(json);
}

void openai_write_outcome(JsonWriter *json, const Choice *choice) {
    const Request *request = choice->request;
    json_write_string(json, "finish_reason", choice_finish_reason(choice));
    if (choice->ending == ENDING_STOP_TOKEN)
        json_write_int(json, "stop_reason", choice->stop);
    else if (choice->ending == ENDING_STOP_STRING)
        json_write_value(json, "stop_reason", json_array_get(request->stop_strings, (size_t)choice->stop));
    else
        json_write_null(json, "stop_reason");

    if (!request->return_token_ids) {
        json_write_null(json, "token_ids");
        return;
    }
    json_begin_array(json, "token_ids");
    for (size_t i = choice->sent.tokens; i < choice->output.count; i++)
        json_write_int(json, NULL, choice->output.scores[i].token);
    json_end_array(json);
}

void openai_write_prompt_ids(JsonWriter *json, const Choice *choice) {
    if (!choice->request->return_token_ids) {
        json_write_null(json, "prompt_token_ids");
        return;
    }
    const TokenList *tokens = &choice->prompt->tokens;
    json_begin_array(json, "prompt_token_ids");
    for (size_t i = 0; i < tokens->count; i++) json_write_int(json, NULL, tokens->ids[i]);
    json_end_array(json);
}

void openai_write_end(const Reply *reply, const Refusal *failure, const char *object, Buffer *out) {
    if (failure) {
        buffer_puts(out, "data: ");
        refusal_write(failure, out);
        buffer_puts(out, "\n\n");
    } else if (reply->request->stream_usage) {
        JsonWriter json = {.out = out};
        begin_event(&json, reply, object);
        json_begin_array(&json, "choices");
        json_end_array(&json);
        openai_write_usage(&json, reply);
        end_event(&json);
    }
    buffer_puts(out, "data: [DONE]\n\n");
}
