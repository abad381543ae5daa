#include "chat/fallback.h"

#include "chat/conversation.h"

static JsonWriter spaced_json(Buffer *out) {
    return (JsonWriter){.out = out, .style = {.item_separator = ", ", .key_separator = ": "}};
}

static void write_tagged(Buffer *out, const CallMarkup *markup, const json_t *name, json_t *arguments) {
    bool is_xml = markup->style == CALLS_XML;
    const char *gap = markup->gap, *key;
    buffer_printf(out, is_xml ? "\n" XML_NAME_OPEN "%s>%s" : "%s%s", json_string_value(name), gap);
    json_t *value;
    json_object_foreach(arguments, key, value) {
        buffer_printf(out,
                      is_xml ? XML_KEY_OPEN "%s>%s" : GLM_KEY_OPEN "%s" GLM_KEY_CLOSE "%s" GLM_VALUE_OPEN,
                      key, gap);
        JsonWriter json = spaced_json(out);
        if (json_is_string(value))
            buffer_append(out, json_string_value(value), json_string_length(value));
        else
            json_write_value(&json, NULL, value);
        buffer_printf(out, is_xml ? "\n" XML_VALUE_CLOSE "%s" : GLM_VALUE_CLOSE "%s", gap);
    }
    if (is_xml) buffer_puts(out, XML_NAME_CLOSE "\n");
}

void fallback_write_call(Buffer *out, const CallMarkup *markup, const json_t *function) {
    json_t *name = json_object_get(function, "name"), *arguments = json_object_get(function, "arguments");
    if (!markup->bare) buffer_puts(out, markup->open);
    if (markup->style == CALLS_JSON) {
        json_t *call = json_pack(markup->listed ? "[{sO sO}]" : "{sO sO}", markup->name_key, name,
                                 markup->arguments_key, arguments);
        JsonWriter json = spaced_json(out);
        buffer_puts(out, markup->gap);
        json_write_value(&json, NULL, call);
        buffer_puts(out, markup->gap);
        json_decref(call);
    } else {
        write_tagged(out, markup, name, arguments);
    }
    buffer_puts(out, markup->close);
}

static json_t *describe(const json_t *tools, const CallMarkup *markup) {
    Buffer text = {0};
    buffer_puts(&text, "You can call these tools:\n");
    for (size_t i = 0; i < json_array_size(tools); i++) {
        JsonWriter json = spaced_json(&text);
        json_write_value(&json, NULL, json_object_get(json_array_get(tools, i), "function"));
        buffer_putc(&text, '\n');
    }
    buffer_puts(&text, "Write a call like this:\n");
    json_t *example = json_pack("{ss s{ss}}", "name", "NAME", "arguments", "KEY", "VALUE");
    fallback_write_call(&text, markup, example);
    json_t *part = json_pack("{ss ss%}", "type", "text", "text", text.data, text.size);
    json_decref(example);
    buffer_free(&text);
    return part;
}

json_t *fallback_add_tools(json_t *messages, const json_t *tools, const CallMarkup *markup) {
    json_t *result = json_copy(messages);
    if (!message_has_role(json_array_get(result, 0), "system"))
        json_array_insert_new(result, 0, json_pack("{ss s[]}", "role", "system", "content"));
    json_t *system = json_copy(json_array_get(result, 0)),
           *parts = json_copy(json_object_get(system, "content"));
    json_array_append_new(parts, describe(tools, markup));
    json_object_set_new(system, "content", parts);
    json_array_set_new(result, 0, system);
    return result;
}
