#include "chat/dialect.h"

#include <string.h>

#include "chat/fallback.h"
#include "chat/results.h"

static void append_string(Buffer *out, const json_t *string) {
    buffer_append(out, json_string_value(string), json_string_length(string));
}

static json_t *take_string(Buffer *text) {
    json_t *string = json_stringn_nocheck(buffer_text(text), text->size);
    buffer_free(text);
    return string;
}

static json_t *joined(const json_t *parts) {
    if (json_array_size(parts) == 1) return json_incref(json_object_get(json_array_get(parts, 0), "text"));
    Buffer text = {0};
    for (size_t i = 0; i < json_array_size(parts); i++) {
        if (i) buffer_putc(&text, '\n');
        append_string(&text, json_object_get(json_array_get(parts, i), "text"));
    }
    return take_string(&text);
}

/* A copy with `suffix` behind the last text. It has at least one part, as the string "" does. */
static json_t *extended(json_t *parts, const char *suffix) {
    json_t *copy = json_copy(parts);
    Buffer text = {0};
    size_t count = json_array_size(copy);
    if (count) {
        append_string(&text, json_object_get(json_array_get(copy, count - 1), "text"));
        json_array_remove(copy, count - 1);
    }
    buffer_puts(&text, suffix);
    json_array_append_new(copy, json_pack("{ss so}", "type", "text", "text", take_string(&text)));
    return copy;
}

static bool is_instruction(const json_t *message) {
    return message_has_role(message, "system") || message_has_role(message, "developer");
}

/* Adds a paragraph to `text`. */
static void add_content(Buffer *text, const json_t *message) {
    json_t *content = joined(json_object_get(message, "content"));
    if (text->size && json_string_length(content)) buffer_puts(text, "\n\n");
    append_string(text, content);
    json_decref(content);
}

/* Appends one message for those from `start` to `end`, with the fields of the first. */
static void add_merged(json_t *result, const json_t *messages, size_t start, size_t end, const char *role) {
    json_t *first = json_array_get(messages, start);
    json_t *message = role || end > start + 1 ? json_copy(first) : json_incref(first);
    if (role) json_object_set_new(message, "role", json_string(role));
    if (end > start + 1) {
        Buffer text = {0};
        for (size_t i = start; i < end; i++) add_content(&text, json_array_get(messages, i));
        json_object_set_new(message, "content",
                            json_pack("[{ss so}]", "type", "text", "text", take_string(&text)));
    }
    json_array_append_new(result, message);
}

/* Instructions inside the conversation never move to its front: every later turn would miss the prefix cache.
 * Only those that open it are merged for a developer's sake, since many templates expect one there. */
static json_t *place_instructions(Dialect dialect, const json_t *messages) {
    json_t *result = json_array();
    size_t count = json_array_size(messages), start = 0;
    bool merges = !dialect.late_system || dialect.system_as_user;
    for (; start < count && is_instruction(json_array_get(messages, start)); start++)
        merges |= !dialect.developer && message_has_role(json_array_get(messages, start), "developer");
    if (start && merges)
        add_merged(result, messages, 0, start,
                   dialect.system_as_user ? "user"
                   : dialect.developer    ? NULL
                                          : "system");
    else
        start = 0;
    for (size_t end; start < count; start = end) {
        const json_t *message = json_array_get(messages, start);
        bool absorbs = !dialect.late_system && !message_has_role(message, "assistant");
        for (end = start + 1; absorbs && end < count && is_instruction(json_array_get(messages, end));) end++;
        const char *role = !dialect.late_system ? "user" : dialect.developer ? NULL : "system";
        add_merged(result, messages, start, end, is_instruction(message) ? role : NULL);
    }
    return result;
}

/* Each call gets a message, and the next result goes after it. */
static json_t *split_calls(const json_t *messages) {
    json_t *result = json_array();
    for (size_t i = 0; i < json_array_size(messages);) {
        json_t *message = json_array_get(messages, i++), *calls = json_object_get(message, "tool_calls");
        if (!calls) json_array_append(result, message);
        for (size_t j = 0; j < json_array_size(calls); j++) {
            json_t *one = j ? json_pack("{ss s[]}", "role", "assistant", "content") : json_copy(message);
            json_object_set_new(one, "tool_calls", json_pack("[O]", json_array_get(calls, j)));
            json_array_append_new(result, one);
            if (i < json_array_size(messages) && message_has_role(json_array_get(messages, i), "tool"))
                json_array_append(result, json_array_get(messages, i++));
        }
    }
    return result;
}

/* A client that sends a plan of its own knows the template, and gets what that makes of it. */
static void add_plan(Dialect dialect, json_t *message) {
    if (!json_object_get(message, "tool_calls") || json_object_get(message, "tool_plan")) return;
    json_t *reasoning = json_object_get(message, "reasoning");
    Buffer plan = {0};
    if (reasoning) append_string(&plan, reasoning);
    if (dialect.hides_text_beside_calls) add_content(&plan, message);
    if (plan.size) json_object_set_new(message, "tool_plan", take_string(&plan));
    buffer_free(&plan);
}

/* The text beside calls gets a message of its own before them. */
static json_t *split_text_from_calls(json_t *messages) {
    json_t *result = json_array();
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        Buffer text = {0};
        if (json_object_get(message, "tool_calls")) add_content(&text, message);
        if (text.size)
            json_array_append_new(result, json_pack("{ss sO}", "role", "assistant", "content",
                                                    json_object_get(message, "content")));
        buffer_free(&text);
        json_array_append(result, message);
    }
    json_decref(messages);
    return result;
}

/* Results become one message of the user's, with any that follows them: roles may have to alternate. */
static json_t *merge_results(json_t *messages) {
    json_t *result = json_array();
    for (size_t start = 0, end = 0; start < json_array_size(messages); start = end) {
        while (message_has_role(json_array_get(messages, end), "tool")) end++;
        bool has_results = end > start;
        if (!has_results || message_has_role(json_array_get(messages, end), "user")) end++;
        add_merged(result, messages, start, end, has_results ? "user" : NULL);
    }
    json_decref(messages);
    return result;
}

/* Moves a message's calls to the end of its text. */
static void write_calls_as_text(json_t *message, const CallMarkup *markup) {
    const json_t *calls = json_object_get(message, "tool_calls");
    if (!calls) return;
    Buffer text = {0};
    add_content(&text, message);
    for (size_t i = 0; i < json_array_size(calls); i++) {
        if (text.size) buffer_putc(&text, '\n');
        fallback_write_call(&text, markup, json_object_get(json_array_get(calls, i), "function"));
    }
    json_object_set_new(message, "content",
                        json_pack("[{ss so}]", "type", "text", "text", take_string(&text)));
    json_object_del(message, "tool_calls");
}

json_t *dialect_spell(Dialect dialect, const json_t *messages, const char *suffix) {
    json_t *result = json_array(), *placed = place_instructions(dialect, messages), *message;
    json_t *converted = dialect.parallel_calls ? json_incref(placed) : split_calls(placed);
    json_decref(placed);
    if (dialect.hides_text_beside_calls && !dialect.plans) converted = split_text_from_calls(converted);
    if (dialect.results_as_user) converted = merge_results(converted);
    if (dialect.unique_ids) results_make_ids_unique(converted);
    size_t i;
    json_array_foreach(converted, i, message) {
        json_t *copy = json_copy(message);
        if (dialect.calls_as_text) write_calls_as_text(copy, dialect.calls_as_text);
        if (dialect.plans) add_plan(dialect, copy);

        json_t *parts = json_object_get(copy, "content");
        const char *ending = suffix && i + 1 == json_array_size(converted) ? suffix : "";
        parts = *ending || json_array_size(parts) == 0 ? extended(parts, ending) : json_incref(parts);
        bool as_parts = message_has_role(copy, "tool") ? dialect.tool_parts : dialect.parts;
        json_object_set_new(copy, "content", as_parts ? json_incref(parts) : joined(parts));
        json_decref(parts);
        json_array_append_new(result, copy);
    }
    json_decref(converted);
    return result;
}
