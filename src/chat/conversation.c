#include "chat/conversation.h"

#include <string.h>

#include "base/memory.h"
#include "chat/json_scan.h"

/* A reader's message starts with the path from where it stands, such as ".role: ", and each caller puts its
 * own step in front. Results are attached before they are filled, so that one release frees them all. */

typedef bool ItemReader(json_t *list, json_t *item, Error *error);

static json_t *member(const json_t *object, const char *key) {
    json_t *value = json_object_get(object, key);
    return json_is_null(value) ? NULL : value;
}

static bool mismatch(Error *error, const char *path, const char *expected, const json_t *found) {
    return error_set(error, "%s: expected %s, found %s", path, expected, json_type_name(found));
}

static bool read_list(json_t *list, const json_t *source, const char *path, ItemReader *read, Error *error) {
    if (!json_is_array(source)) return mismatch(error, path, "an array", source);
    for (size_t i = 0; i < json_array_size(source); i++) {
        if (read(list, json_array_get(source, i), error)) continue;
        Error cause = *error;
        return error_set(error, "%s[%zu]%s", path, i, cause.message);
    }
    return true;
}

static json_t *add_object(json_t *list) {
    json_t *object = json_object();
    json_array_append_new(list, object);
    return object;
}

static json_t *add_member(json_t *object, const char *key, json_t *value) {
    json_object_set_new(object, key, value);
    return value;
}

/* Copies the string that the last step of `path` names. */
static bool copy_string(json_t *to, const json_t *from, const char *path, bool required, Error *error) {
    const char *key = strrchr(path, '.') + 1;
    json_t *value = member(from, key);
    if (!value && !required) return true;
    if (!json_is_string(value)) return mismatch(error, path, "a string", json_object_get(from, key));
    json_object_set(to, key, value);
    return true;
}

static void add_text(json_t *parts, json_t *text) {
    json_array_append_new(parts, json_pack("{s:s, s:O}", "type", "text", "text", text));
}

static bool read_part(json_t *parts, json_t *part, Error *error) {
    static const struct {
        const char *type, *path;
    } kinds[] = {{"text", ".text"},
                 {"input_text", ".text"},
                 {"output_text", ".text"},
                 {"refusal", ".refusal"},
                 {"thinking", ".thinking"}};
    if (json_is_string(part)) {
        add_text(parts, part);
        return true;
    }
    if (!json_is_object(part)) return mismatch(error, "", "an object or a string", part);
    json_t *type = json_object_get(part, "type");
    if (!json_is_string(type)) return mismatch(error, ".type", "a string", type);
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (!json_is_word(type, kinds[i].type)) continue;
        json_t *text = json_object_get(part, kinds[i].path + 1);
        if (json_is_null(text)) return true;
        if (!json_is_string(text)) return mismatch(error, kinds[i].path, "a string", text);
        add_text(parts, text);
        return true;
    }
    return error_set(error, ".type: only text is supported, found '%.40s'", json_string_value(type));
}

/* The `function` of a tool or of a call. */
static json_t *function_of(const json_t *item, Error *error) {
    json_t *type = member(item, "type"), *function = json_object_get(item, "function");
    if (!json_is_object(item))
        mismatch(error, "", "an object", item);
    else if (type && !json_is_word(type, "function"))
        error_format(error, ".type: only 'function' is supported");
    else if (!json_is_object(function))
        mismatch(error, ".function", "an object", function);
    else
        return function;
    return NULL;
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
    json_t *given = function_of(source, error), *call = add_object(calls);
    if (!given || !copy_string(call, source, ".id", false, error)) return false;
    add_member(call, "type", json_string("function"));
    json_t *function = add_member(call, "function", json_object());
    if (!copy_string(function, given, ".function.name", true, error)) return false;
    add_member(function, "arguments", read_arguments(member(given, "arguments")));
    return true;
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
    return read_reasoning(message, source, error) && copy_string(message, source, ".tool_plan", false, error);
}

static bool read_message(json_t *messages, json_t *source, Error *error) {
    if (!json_is_object(source)) return mismatch(error, "", "an object", source);
    json_t *message = add_object(messages), *content = member(source, "content");
    if (!copy_string(message, source, ".role", true, error)) return false;
    json_t *role = member(message, "role"), *parts = add_member(message, "content", json_array());
    if (json_is_string(content))
        add_text(parts, content);
    else if (content && !json_is_array(content))
        return mismatch(error, ".content", "a string, an array of parts or null", content);
    else if (content && !read_list(parts, content, ".content", read_part, error))
        return false;
    if (json_is_word(role, "assistant") && !read_assistant(message, source, error)) return false;
    if (json_is_word(role, "tool") && !copy_string(message, source, ".tool_call_id", false, error))
        return false;
    return copy_string(message, source, ".name", false, error);
}

static bool read_tool(json_t *tools, json_t *source, Error *error) {
    json_t *given = function_of(source, error), *tool = add_object(tools);
    if (!given) return false;
    add_member(tool, "type", json_string("function"));
    json_t *function =
        add_member(tool, "function", json_pack("{sn sn sn}", "name", "description", "parameters"));
    json_t *parameters = member(given, "parameters");
    if (parameters && !json_is_object(parameters))
        return mismatch(error, ".function.parameters", "an object", parameters);
    if (parameters) json_object_set(function, "parameters", parameters);
    json_t *strict = member(given, "strict");
    if (strict && !json_is_boolean(strict)) return mismatch(error, ".function.strict", "a boolean", strict);
    if (json_is_true(strict)) json_object_set(function, "strict", strict);
    return copy_string(function, given, ".function.name", true, error) &&
           copy_string(function, given, ".function.description", false, error);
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

bool conversation_read(Conversation *conversation, json_t *messages, json_t *tools, json_t *documents,
                       Error *error) {
    *conversation = (Conversation){.messages = json_array()};
    bool ok = read_list(conversation->messages, messages, "messages", read_message, error) &&
              (json_array_size(messages) || error_set(error, "messages: expected at least one message")) &&
              read_optional(&conversation->tools, tools, "tools", read_tool, error) &&
              read_optional(&conversation->documents, documents, "documents", read_document, error);
    if (!ok) conversation_free(conversation);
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
