#include "server/formats/responses_input.h"

#include <string.h>

#include "base/memory.h"
#include "server/formats/items.h"

json_t *responses_tool_name(const json_t *space, const Fields *item) {
    json_t *name = field_required_text(item, "name");
    if (!name || !json_string_length(space)) return json_incref(name);
    return json_sprintf("%s__%s", json_string_value(space), json_string_value(name));
}

static void add_part(json_t *message, const Fields *part) {
    const json_t *type = field_required_text(part, "type");
    if (field_is(part, "type", "refusal"))
        translation_add_text(message, field_text(part, "refusal"));
    else if (field_is(part, "type", "input_text") || field_is(part, "type", "output_text") ||
             field_is(part, "type", "text"))
        translation_add_text(message, field_required_text(part, "text"));
    else if (type)
        translation_add_placeholder(message, json_string_value(type));
}

static void add_content(json_t *message, const Fields *item, const char *name) {
    if (json_is_string(field_value(item, name)))
        translation_add_text(message, field_value(item, name));
    else
        for (Items parts = items_of(item, name); items_next(&parts);) add_part(message, &parts.item);
}

static void read_message(Translation *to, const Fields *item) {
    if (field_is(item, "role", "assistant"))
        add_content(translation_assistant(to), item, "content");
    else if (field_is(item, "role", "user") || field_is(item, "role", "system") ||
             field_is(item, "role", "developer"))
        add_content(translation_add_message(to, field_string(item, "role")), item, "content");
    else
        field_mismatch(item, "role", "user, assistant, system or developer");
}

static void read_reasoning(Translation *to, const Fields *item) {
    const char *name = json_array_size(field_value(item, "content")) ? "content" : "summary";
    for (Items parts = items_of(item, name); items_next(&parts);)
        translation_add_reasoning(to, field_text(&parts.item, "text"));
}

static void read_call(Translation *to, const Fields *item, bool is_custom) {
    json_t *name = responses_tool_name(field_text(item, "namespace"), item);
    json_t *arguments = is_custom ? json_pack("{sO*}", "input", field_text(item, "input"))
                                  : json_incref(field_value(item, "arguments"));
    translation_add_call(to, field_text(item, "call_id"), name, arguments);
    json_decref(arguments);
    json_decref(name);
}

/* A new object of what an item says, without what only identifies it. */
static json_t *substance(const Fields *item) {
    static const char *const labels[] = {"type", "id", "call_id", "status", "agent", "caller", "execution"};
    json_t *rest = json_copy(item->object);
    for (size_t i = 0; i < COUNT_OF(labels); i++) json_object_del(rest, labels[i]);
    return rest;
}

/* A string as it is, and any other value as JSON. */
static void add_value(json_t *message, json_t *value) {
    if (json_is_string(value)) {
        translation_add_text(message, value);
        return;
    }
    Buffer text = {0};
    json_write_value(&(JsonWriter){.out = &text}, NULL, value);
    json_t *string = json_stringn_nocheck(text.data, text.size);
    translation_add_text(message, string);
    json_decref(string);
    buffer_free(&text);
}

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

static json_t *call_id(const Fields *item) {
    return field_text(item, field_value(item, "call_id") ? "call_id" : "id");
}

/* A call to one of the API's built-in tools, such as shell_call, reads as one to a function of that name. A
 * hosted tool's holds its own result, and without one it tells the model nothing. */
static void read_built_in_call(Translation *to, const Fields *item, const char *type) {
    static const char *const results[] = {"output", "outputs", "results", "error"};
    json_t *arguments = substance(item), *result = NULL;
    for (size_t i = 0; i < COUNT_OF(results); i++) {
        if (!result) result = field_value(item, results[i]);
        json_object_del(arguments, results[i]);
    }
    json_object_del(arguments, "result"); /* an image */
    json_t *name =
        json_stringn_nocheck(type, strlen(type) - (ends_with(type, "_call") ? strlen("_call") : 0));
    json_t *own = json_object_size(arguments) == 1 ? field_value(item, "arguments") : NULL;
    if (result || field_value(item, "call_id"))
        translation_add_call(to, call_id(item), name, own ? own : arguments);
    if (result) add_value(translation_add_result(to, call_id(item)), result);
    json_decref(name);
    json_decref(arguments);
}

static void read_built_in_output(Translation *to, const Fields *item) {
    json_t *message = translation_add_result(to, call_id(item)), *rest = substance(item);
    json_t *output = field_value(item, field_value(item, "result") ? "result" : "output");
    if (field_is(item, "type", "computer_call_output"))
        translation_add_placeholder(message, "image");
    else
        add_value(message, output ? output : rest);
    json_decref(rest);
}

static void read_agent_message(Translation *to, const Fields *item) {
    json_t *message = translation_add_message(to, "user");
    const char *author = field_string(item, "author");
    json_t *heading = author ? json_sprintf("Message from %s:", author) : NULL;
    translation_add_text(message, heading);
    json_decref(heading);
    add_content(message, item, "content");
}

/* Any other item is refused, unless it says nothing. */
static void read_other(Translation *to, const Fields *item) {
    json_t *rest = substance(item);
    if (field_is(item, "type", "current_time_reminder") || field_is(item, "type", "reasoning_deadline"))
        add_value(translation_add_message(to, "system"), rest);
    else if (field_is(item, "type", "item_reference"))
        field_mismatch(item, "type", "the item itself, as this server stores none");
    else if (json_object_size(rest) || field_is(item, "type", "compaction_trigger"))
        field_mismatch(item, "type", "an item that this server can show to the model");
    json_decref(rest);
}

static void read_item(Translation *to, const Fields *item) {
    const char *type = field_string(item, "type");
    if (!type || field_is(item, "type", "message"))
        read_message(to, item);
    else if (field_is(item, "type", "reasoning"))
        read_reasoning(to, item);
    else if (field_is(item, "type", "function_call") || field_is(item, "type", "custom_tool_call"))
        read_call(to, item, field_is(item, "type", "custom_tool_call"));
    else if (field_is(item, "type", "function_call_output") ||
             field_is(item, "type", "custom_tool_call_output"))
        add_content(translation_add_result(to, field_text(item, "call_id")), item, "output");
    else if (ends_with(type, "_call") || field_is(item, "type", "program"))
        read_built_in_call(to, item, type);
    else if (ends_with(type, "_output"))
        read_built_in_output(to, item);
    else if (field_is(item, "type", "agent_message"))
        read_agent_message(to, item);
    else if (!field_is(item, "type", "additional_tools") && !field_is(item, "type", "configuration_update"))
        read_other(to, item);
}

void responses_read_input(Translation *to, const Fields *fields) {
    json_t *instructions = field_text(fields, "instructions"), *input = field_value(fields, "input");
    if (json_string_length(instructions))
        translation_add_text(translation_add_message(to, "system"), instructions);
    if (json_is_string(input))
        translation_add_text(translation_add_message(to, "user"), input);
    else if (!json_array_size(input))
        field_mismatch(fields, "input", "a string or an array of at least one item");
    else
        for (Items items = items_of(fields, "input"); items_next(&items);) read_item(to, &items.item);
}
