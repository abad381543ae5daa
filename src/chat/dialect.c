#include "chat/dialect.h"

#include <string.h>

static bool has_role(const json_t *message, const char *role) {
    return strcmp(json_string_value(json_object_get(message, "role")), role) == 0;
}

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

/* Developer messages become system messages. Many templates accept only one of those, and only first, so
 * vLLM merges them all there. */
static json_t *without_developer(const json_t *messages) {
    json_t *result = json_array(), *message, *last = NULL;
    Buffer text = {0};
    size_t i, count = 0;
    json_array_foreach(messages, i, message) {
        if (!has_role(message, "system") && !has_role(message, "developer")) {
            json_array_append(result, message);
            continue;
        }
        json_t *content = joined(json_object_get(message, "content"));
        if (text.size && json_string_length(content)) buffer_puts(&text, "\n\n");
        append_string(&text, content);
        json_decref(content);
        last = message;
        count++;
    }
    json_t *system = count == 1 ? json_copy(last)
                                : json_pack("{sn s[{ss so}]}", "role", "content", "type", "text", "text",
                                            take_string(&text));
    buffer_free(&text);
    json_object_set_new(system, "role", json_string("system"));
    json_array_insert_new(result, 0, system);
    return result;
}

json_t *dialect_spell(Dialect dialect, const json_t *messages, const char *suffix) {
    json_t *result = json_array(), *converted = NULL, *message;
    for (size_t i = 0; !dialect.developer && !converted && i < json_array_size(messages); i++)
        if (has_role(json_array_get(messages, i), "developer")) converted = without_developer(messages);
    if (converted) messages = converted;
    size_t i;
    json_array_foreach(messages, i, message) {
        json_t *parts = json_object_get(message, "content"), *copy = json_copy(message);
        const char *ending = suffix && i + 1 == json_array_size(messages) ? suffix : "";
        parts = *ending || json_array_size(parts) == 0 ? extended(parts, ending) : json_incref(parts);
        bool as_parts = has_role(message, "tool") ? dialect.tool_parts : dialect.parts;
        json_object_set_new(copy, "content", as_parts ? json_incref(parts) : joined(parts));
        json_decref(parts);
        json_array_append_new(result, copy);
    }
    json_decref(converted);
    return result;
}

static bool shows_tool_result(const JinjaTemplate *template, Dialect dialect, const json_t *variables) {
    static const char result[] = "sample result", id[] = "call12345";
    json_t *user = json_pack("{ss s[]}", "role", "user", "content");
    json_t *call =
        json_pack("{ss ss s{ss s{}}}", "id", id, "type", "function", "function", "name", "f", "arguments");
    json_t *assistant = json_pack("{ss s[] s[o]}", "role", "assistant", "content", "tool_calls", call);
    json_t *part = json_pack("{ss ss}", "type", "text", "text", result);
    json_t *tool = json_pack("{ss ss s[o]}", "role", "tool", "tool_call_id", id, "content", part);
    json_t *messages = json_pack("[ooo]", user, assistant, tool);
    json_t *all = json_copy((json_t *)variables);
    json_object_set_new(all, "messages", dialect_spell(dialect, messages, NULL));
    Buffer prompt = {0};
    Error error;
    bool shows = jinja_render(template, all, &prompt, &error) && strstr(buffer_text(&prompt), result);
    buffer_free(&prompt);
    json_decref(all);
    json_decref(messages);
    return shows;
}

Dialect dialect_detect(const JinjaTemplate *template, const char *source, ContentFormat format,
                       const json_t *variables) {
    Dialect dialect = {
        .parts = format == CONTENT_FORMAT_AUTO ? jinja_loops_over_field(template, "messages", "content")
                                               : format == CONTENT_FORMAT_OPENAI,
        .developer = strstr(source, "'developer'") || strstr(source, "\"developer\""),
    };
    /* Most templates garble or drop a tool's result unless it is a string, whatever they do with other
     * content. A few loop over it, and would print a string letter by letter. Only a trial tells. */
    if (dialect.parts && !shows_tool_result(template, dialect, variables)) {
        dialect.tool_parts = true;
        dialect.tool_parts = shows_tool_result(template, dialect, variables);
    }
    return dialect;
}
