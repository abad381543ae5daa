#include "chat/tools.h"

#include "chat/reading.h"

/* The grammar is shown to the model, and not enforced. */
static json_t *custom_parameters(const json_t *custom) {
    const json_t *grammar = json_object_get(json_object_get(custom, "format"), "grammar");
    const char *definition = json_string_value(json_object_get(grammar, "definition"));
    json_t *description =
        definition ? json_sprintf("Raw text in this grammar:\n%s", definition) : json_string("Raw text");
    return json_pack("{ss s{s{ss so}} s[s]}", "type", "object", "properties", "input", "type", "string",
                     "description", description, "required", "input");
}

static bool read_custom(json_t *function, const json_t *given, Error *error) {
    add_member(function, "parameters", custom_parameters(given));
    add_member(function, "custom", json_true());
    return copy_string(function, given, ".custom.name", true, error) &&
           copy_string(function, given, ".custom.description", false, error);
}

bool read_tool(json_t *tools, json_t *source, Error *error) {
    bool is_custom;
    json_t *given = function_of(source, &is_custom, error), *tool = add_object(tools);
    if (!given) return false;
    add_member(tool, "type", json_string("function"));
    json_t *function =
        add_member(tool, "function", json_pack("{sn sn sn}", "name", "description", "parameters"));
    if (is_custom) return read_custom(function, given, error);
    json_t *parameters = member(given, "parameters");
    if (parameters && !json_is_object(parameters))
        return mismatch(error, ".function.parameters", "an object", parameters);
    if (parameters) json_object_set(function, "parameters", parameters);
    /* Some clients put it beside the function, where the Responses format has it. */
    json_t *strict = member(given, "strict") ? member(given, "strict") : member(source, "strict");
    if (strict && !json_is_boolean(strict)) return mismatch(error, ".function.strict", "a boolean", strict);
    if (json_is_true(strict)) json_object_set(function, "strict", strict);
    return copy_string(function, given, ".function.name", true, error) &&
           copy_string(function, given, ".function.description", false, error);
}

const json_t *tools_find(const json_t *tools, const char *name, size_t size, bool as_prefix) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = json_object_get(json_array_get(tools, i), "function");
        const json_t *declared = json_object_get(function, "name");
        size_t length = json_string_length(declared);
        if ((as_prefix ? length >= size : length == size) &&
            memcmp(json_string_value(declared), name, size) == 0)
            return function;
    }
    return NULL;
}

json_t *tools_shown(json_t *tools) {
    json_t *shown = json_copy(tools);
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *function = json_object_get(json_array_get(tools, i), "function");
        if (!tool_is_strict(function) && !json_object_get(function, "custom")) continue;
        function = json_copy(function);
        json_object_del(function, "strict");
        json_object_del(function, "custom");
        json_array_set_new(shown, i, json_pack("{ss so}", "type", "function", "function", function));
    }
    return shown;
}

bool tools_call_is_custom(const json_t *tools, const Block *call) {
    return json_object_get(tools_find(tools, call->name, strlen(call->name), false), "custom");
}

/* If the model named the argument otherwise, the tool gets all that was written, and can tell the model what
 * is wrong with it. */
void tools_write_custom_input(JsonWriter *json, const char *key, const Block *call) {
    Error error;
    json_t *arguments = json_read_text(buffer_text(&call->text), call->text.size, &error);
    const json_t *input = json_object_get(arguments, "input");
    if (json_is_string(input))
        json_write_value(json, key, input);
    else
        json_write_text(json, key, buffer_text(&call->text), call->cut ? 0 : call->text.size);
    json_decref(arguments);
}
