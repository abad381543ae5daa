#include "chat/conversation.h"

#include <string.h>

#include "base/memory.h"
#include "chat/json_scan.h"
#include "chat/reading.h"
#include "chat/results.h"

static void add_text(json_t *parts, json_t *text) {
    json_array_append_new(parts, json_pack("{s:s, s:O}", "type", "text", "text", text));
}

/* Where a part of this type has its text; NULL if it has none. */
static const char *text_path(const json_t *type) {
    static const struct {
        const char *type, *path;
    } kinds[] = {{"text", ".text"},
                 {"input_text", ".text"},
                 {"output_text", ".text"},
                 {"refusal", ".refusal"},
                 {"thinking", ".thinking"}};
    for (size_t i = 0; i < COUNT_OF(kinds); i++)
        if (json_is_word(type, kinds[i].type)) return kinds[i].path;
    return NULL;
}

static bool read_part(json_t *parts, json_t *part, Error *error) {
    if (json_is_string(part)) {
        add_text(parts, part);
        return true;
    }
    if (!json_is_object(part)) return mismatch(error, "", "an object or a string", part);
    json_t *type = json_object_get(part, "type");
    if (!json_is_string(type)) return mismatch(error, ".type", "a string", type);
    const char *path = text_path(type);
    if (!path)
        return error_set(error, ".type: only text is supported, found '%.40s'", json_string_value(type));
    json_t *text = json_object_get(part, path + 1);
    if (json_is_null(text)) return true;
    if (!json_is_string(text)) return mismatch(error, path, "a string", text);
    add_text(parts, text);
    return true;
}

/* An agent sends a result again with every later turn, so refusing its image would end the session. */
static bool read_result_part(json_t *parts, json_t *part, Error *error) {
    const json_t *type = json_object_get(part, "type");
    if (!json_is_string(type) || text_path(type)) return read_part(parts, part, error);
    json_t *text =
        conversation_placeholder(json_is_word(type, "image_url") ? "image" : json_string_value(type));
    add_text(parts, text);
    json_decref(text);
    return true;
}

json_t *conversation_placeholder(const char *type) {
    return json_sprintf("[%s omitted: this model reads only text]", type);
}

/* NULL unless the string holds JSON, or its start: a call that was cut short is shown as far as it went. */
static json_t *parse_arguments(const json_t *string) {
    const char *text = json_string_value(string);
    size_t size = json_string_length(string);
    if (strspn(text, " \t\r\n") == size) return json_null();
    Error error;
    json_t *value = json_read_text(text, size, &error);
    Buffer whole = {0};
    if (!value && json_complete(&whole, text, size)) value = json_read_text(whole.data, whole.size, &error);
    buffer_free(&whole);
    return value;
}

/* Agents replay the model's mistakes on every later turn, so refusing one would end the session. Templates
 * need an object, and whatever is not one stays visible inside one. */
static json_t *read_arguments(json_t *given) {
    json_t *value = json_is_string(given) ? parse_arguments(given) : given ? json_incref(given) : json_null();
    if (json_is_string(value)) { /* encoded twice */
        json_t *inner = parse_arguments(value);
        json_decref(value);
        value = inner;
    }
    if (json_is_object(value)) return value;
    if (json_is_null(value)) return json_object();
    json_decref(value);
    return json_pack("{sO}", "arguments", given);
}

static bool read_call(json_t *calls, json_t *source, Error *error) {
    bool is_custom;
    json_t *given = function_of(source, &is_custom, error), *call = add_object(calls);
    if (!given || !copy_string(call, source, ".id", false, error)) return false;
    add_member(call, "type", json_string("function"));
    json_t *function = add_member(call, "function", json_object());
    if (!copy_string(function, given, is_custom ? ".custom.name" : ".function.name", true, error))
        return false;
    add_member(function, "arguments",
               is_custom ? json_pack("{sO*}", "input", member(given, "input"))
                         : read_arguments(member(given, "arguments")));
    return true;
}

/* The one call of the API's older form. */
static bool read_function_call(json_t *message, json_t *given, Error *error) {
    if (!json_is_string(json_object_get(given, "name")))
        return mismatch(error, ".function_call.name", "a string", json_object_get(given, "name"));
    json_t *source = json_pack("{sO}", "function", given);
    bool ok = read_call(add_member(message, "tool_calls", json_array()), source, error);
    json_decref(source);
    return ok;
}

/* Clients send it under any of these names, some leaving the others empty, and templates read any of them. */
static bool read_reasoning(json_t *message, const json_t *source, Error *error) {
    static const char *const paths[] = {".reasoning", ".reasoning_content", ".thinking"};
    json_t *reasoning = NULL;
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        json_t *text = member(source, paths[i] + 1);
        if (text && !json_is_string(text)) return mismatch(error, paths[i], "a string", text);
        if (text && json_string_length(reasoning) == 0) reasoning = text;
    }
    for (size_t i = 0; reasoning && i < COUNT_OF(paths); i++)
        json_object_set(message, paths[i] + 1, reasoning);
    return true;
}

static bool read_assistant(json_t *message, const json_t *source, Error *error) {
    json_t *calls = member(source, "tool_calls");
    bool has_calls = calls && !(json_is_array(calls) && json_array_size(calls) == 0);
    if (has_calls &&
        !read_list(add_member(message, "tool_calls", json_array()), calls, ".tool_calls", read_call, error))
        return false;
    json_t *older = member(source, "function_call"), *refusal = member(source, "refusal");
    if (older && !has_calls && !read_function_call(message, older, error)) return false;
    if (json_string_length(refusal)) add_text(member(message, "content"), refusal);
    return read_reasoning(message, source, error) && copy_string(message, source, ".tool_plan", false, error);
}

/* No template has a place for `is_error`, so the text says it. */
static bool read_result(json_t *message, const json_t *source, Error *error) {
    json_t *is_error = member(source, "is_error"), *parts = member(message, "content");
    if (is_error && !json_is_boolean(is_error)) return mismatch(error, ".is_error", "a boolean", is_error);
    if (json_is_true(is_error)) {
        const json_t *first = json_object_get(json_array_get(parts, 0), "text");
        Buffer text = {0};
        buffer_puts(&text, json_string_length(first) ? "Error: " : "Error");
        if (first) buffer_append(&text, json_string_value(first), json_string_length(first));
        json_array_remove(parts, 0);
        json_array_insert_new(parts, 0, json_pack("{ss ss%}", "type", "text", "text", text.data, text.size));
        buffer_free(&text);
    }
    return copy_string(message, source, ".tool_call_id", false, error);
}

const char *conversation_standard_role(const json_t *role) {
    static const char *const roles[] = {"user", "assistant", "tool", "system", "developer"};
    const char *text = json_string_value(role);
    if (!text || strlen(text) != json_string_length(role)) return NULL;
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        if (strcasecmp(text, roles[i]) == 0) return roles[i];
    return strcasecmp(text, "function") == 0 ? "tool" : NULL;
}

static bool read_message(json_t *messages, json_t *source, Error *error) {
    if (!json_is_object(source)) return mismatch(error, "", "an object", source);
    json_t *message = add_object(messages), *content = member(source, "content");
    if (!copy_string(message, source, ".role", true, error)) return false;
    const char *standard = conversation_standard_role(member(message, "role"));
    if (standard && !message_has_role(message, standard)) add_member(message, "role", json_string(standard));
    json_t *parts = add_member(message, "content", json_array());
    bool is_result = message_has_role(message, "tool");
    if (json_is_string(content))
        add_text(parts, content);
    else if (content && !json_is_array(content))
        return mismatch(error, ".content", "a string, an array of parts or null", content);
    else if (content &&
             !read_list(parts, content, ".content", is_result ? read_result_part : read_part, error))
        return false;
    if (message_has_role(message, "assistant")) {
        if (!read_assistant(message, source, error)) return false;
    } else if (json_array_size(member(source, "tool_calls"))) {
        return error_set(error, ".tool_calls: only a message with the role 'assistant' can have them");
    }
    if (json_array_size(member(source, "tools")))
        return error_set(error, ".tools: a message cannot have them; send them in the request's `tools`");
    if (is_result && !read_result(message, source, error)) return false;
    return copy_string(message, source, ".name", false, error);
}

static bool read_document(json_t *documents, json_t *source, Error *error) {
    json_array_append(documents, source);
    return json_is_object(source) || mismatch(error, "", "an object", source);
}

static bool read_optional(json_t **list, const json_t *source, const char *path, ItemReader *read,
                          Error *error) {
    if (!source || json_is_null(source) || (json_is_array(source) && json_array_size(source) == 0))
        return true;
    *list = json_array();
    return read_list(*list, source, path, read, error);
}

static size_t values_in_arguments(const json_t *function) {
    const json_t *given = json_object_get(function, "arguments");
    const char *text = json_string_value(given);
    size_t size = json_string_length(given);
    if (!text || text[strspn(text, " \t\r\n")] != '"') return json_count_values(text, size);
    json_t *inner = parse_arguments(given); /* encoded twice */
    size_t count = json_count_values(json_string_value(inner), json_string_length(inner));
    json_decref(inner);
    return count;
}

/* Arguments come as strings, so the count of the body's values has passed over them. */
static bool check_arguments_size(const json_t *messages, Error *error) {
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *message = json_array_get(messages, i), *calls = json_object_get(message, "tool_calls");
        count += values_in_arguments(json_object_get(message, "function_call"));
        for (size_t j = 0; j < json_array_size(calls); j++)
            count += values_in_arguments(json_object_get(json_array_get(calls, j), "function"));
    }
    return count <= JSON_MAX_VALUES ||
           error_set(error,
                     "messages: the arguments of its tool calls hold more than %d JSON values; shorten them",
                     JSON_MAX_VALUES);
}

bool conversation_read(Conversation *conversation, json_t *messages, json_t *tools, json_t *documents,
                       Error *error) {
    *conversation = (Conversation){.messages = json_array()};
    bool ok = check_arguments_size(messages, error) &&
              read_list(conversation->messages, messages, "messages", read_message, error) &&
              (json_array_size(messages) || error_set(error, "messages: expected at least one message")) &&
              read_optional(&conversation->tools, tools, "tools", read_tool, error) &&
              read_optional(&conversation->documents, documents, "documents", read_document, error);
    if (!ok) conversation_free(conversation);
    for (size_t i = 0; i < json_array_size(conversation->messages); i++)
        results_order(conversation->messages, i);
    return ok;
}

void conversation_free(Conversation *conversation) {
    json_decref(conversation->messages);
    json_decref(conversation->tools);
    json_decref(conversation->documents);
    *conversation = (Conversation){0};
}

void conversation_last_text(const Conversation *conversation, Buffer *out) {
    const json_t *messages = conversation->messages;
    const json_t *parts = json_object_get(json_array_get(messages, json_array_size(messages) - 1), "content");
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *text = json_object_get(json_array_get(parts, i), "text");
        buffer_append(out, json_string_value(text), json_string_length(text));
    }
}
