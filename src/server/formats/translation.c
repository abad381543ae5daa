#include "server/formats/translation.h"

#include <stdio.h>
#include <string.h>

#include "base/memory.h"
#include "server/formats/chat_request.h"
#include "server/formats/items.h"
#include "server/formats/openai.h"

Translation translation_begin(const Fields *source) {
    static const char *const alike[] = {"stream",
                                        "temperature",
                                        "top_p",
                                        "top_k",
                                        "min_p",
                                        "repetition_penalty",
                                        "presence_penalty",
                                        "frequency_penalty",
                                        "logit_bias",
                                        "seed",
                                        "stop",
                                        "stop_token_ids",
                                        "ignore_eos",
                                        "skip_special_tokens",
                                        "min_tokens",
                                        "priority",
                                        "cache_salt",
                                        "request_id",
                                        "chat_template_kwargs",
                                        "thinking_token_budget",
                                        "parallel_tool_calls",
                                        "structured_outputs",
                                        "thinking",
                                        "enable_thinking",
                                        "reasoning_effort",
                                        "include_reasoning",
                                        "response_format",
                                        "max_tokens",
                                        "documents",
                                        "reasoning",
                                        "allowed_token_ids",
                                        "bad_words",
                                        "repetition_detection",
                                        "logprob_token_ids"};
    Translation translation = {.body = json_object(), .messages = json_array(), .refusal = source->refusal};
    translation_set(&translation, "messages", translation.messages);
    for (size_t i = 0; i < COUNT_OF(alike); i++)
        translation_set(&translation, alike[i], json_incref(field_value(source, alike[i])));
    return translation;
}

void translation_free(Translation *translation) { json_decref(translation->body); }

void translation_set(Translation *translation, const char *name, json_t *value) {
    if (value) json_object_set_new(translation->body, name, value);
}

static void append(json_t *object, const char *list, json_t *item) {
    if (!json_object_get(object, list)) json_object_set_new(object, list, json_array());
    json_array_append_new(json_object_get(object, list), item);
}

void translation_add_tool(Translation *translation, json_t *name, json_t *description, json_t *parameters,
                          bool strict) {
    append(translation->body, "tools",
           json_pack("{ss s{sO* sO* sO* sb}}", "type", "function", "function", "name", name, "description",
                     description, "parameters", parameters, "strict", strict));
}

void translation_add_custom_tool(Translation *translation, json_t *name, json_t *description,
                                 json_t *grammar) {
    append(translation->body, "tools",
           json_pack("{ss s{sO* sO* s{s{sO*}}}}", "type", "custom", "custom", "name", name, "description",
                     description, "format", "grammar", "definition", grammar));
}

void translation_name_tool(Translation *translation, json_t *name) {
    translation_set(translation, "tool_choice",
                    json_pack("{ss s{sO*}}", "type", "function", "function", "name", name));
}

void translation_set_schema(Translation *translation, json_t *schema) {
    translation_set(
        translation, "response_format",
        json_pack("{ss s{ss sO*}}", "type", "json_schema", "json_schema", "name", "reply", "schema", schema));
}

json_t *translation_add_message(Translation *translation, const char *role) {
    json_t *message = json_pack("{ss s[]}", "role", role, "content");
    json_array_append_new(translation->messages, message);
    return message;
}

json_t *translation_add_result(Translation *translation, json_t *call_id) {
    json_t *message = translation_add_message(translation, "tool");
    if (call_id) json_object_set(message, "tool_call_id", call_id);
    return message;
}

json_t *translation_assistant(Translation *translation) {
    json_t *last = json_array_get(translation->messages, json_array_size(translation->messages) - 1);
    return field_is(&(Fields){.object = last}, "role", "assistant")
               ? last
               : translation_add_message(translation, "assistant");
}

void translation_add_reasoning(Translation *translation, json_t *text) {
    if (!json_string_length(text)) return;
    json_t *message = translation_assistant(translation);
    /* Thought after a finished answer opens another turn. Results must follow their calls directly. */
    if (json_array_size(json_object_get(message, "content")) && !json_object_get(message, "tool_calls"))
        message = translation_add_message(translation, "assistant");
    append(message, "reasoning", json_incref(text));
}

void translation_add_call(Translation *translation, json_t *id, json_t *name, json_t *arguments) {
    append(translation_assistant(translation), "tool_calls",
           json_pack("{sO* ss s{sO* sO*}}", "id", id, "type", "function", "function", "name", name,
                     "arguments", arguments));
}

void translation_add_text(json_t *message, json_t *text) {
    if (json_string_length(text))
        append(message, "content", json_pack("{ss sO}", "type", "text", "text", text));
}

void translation_add_placeholder(json_t *message, const char *type) {
    json_t *text = conversation_placeholder(type);
    translation_add_text(message, text);
    json_decref(text);
}

/* Reasoning was gathered as lists, since extending a string each time would take quadratic time. */
static void join_reasoning(json_t *message) {
    const json_t *pieces = json_object_get(message, "reasoning");
    if (!pieces) return;
    Buffer text = {0};
    for (size_t i = 0; i < json_array_size(pieces); i++) {
        const json_t *piece = json_array_get(pieces, i);
        if (i) buffer_putc(&text, '\n');
        buffer_append(&text, json_string_value(piece), json_string_length(piece));
    }
    json_object_set_new(message, "reasoning", json_stringn_nocheck(buffer_text(&text), text.size));
    buffer_free(&text);
}

Fields translation_finish(Translation *translation) {
    for (size_t i = 0; i < json_array_size(translation->messages); i++)
        join_reasoning(json_array_get(translation->messages, i));
    return (Fields){.object = translation->body, .refusal = translation->refusal};
}

static void rename_field(Refusal *refusal, const Renaming *name) {
    size_t size = strlen(name->translated);
    Error cause = refusal->error;
    if (strncmp(cause.message, name->translated, size) == 0)
        error_format(&refusal->error, "%s%s", name->original, cause.message + size);
    snprintf(refusal->param, sizeof refusal->param, "%s", name->original);
}

bool translation_read(Translation *translation, Request *request, const Renaming *names) {
    Fields fields = translation_finish(translation);
    if (!fields_ok(&fields)) return false;
    openai_read_fields(request, &fields);
    if (fields_ok(&fields) && chat_request_read(request, &fields)) return true;
    for (; names->translated; names++)
        if (strcmp(fields.refusal->param, names->translated) == 0) rename_field(fields.refusal, names);
    return false;
}
