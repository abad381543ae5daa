/* From a body of the Responses format to one of Chat Completions. */
#include "base/memory.h"
#include "server/formats/items.h"
#include "server/formats/responses.h"
#include "server/formats/translation.h"

enum { MAX_NAMESPACE_BYTES = 256 };

/* A new reference, or NULL if the item is refused. */
static json_t *model_name(const json_t *space, const Fields *item) {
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
    json_t *name = model_name(field_text(item, "namespace"), item);
    json_t *arguments = is_custom ? json_pack("{sO*}", "input", field_text(item, "input"))
                                  : json_incref(field_value(item, "arguments"));
    translation_add_call(to, field_text(item, "call_id"), name, arguments);
    json_decref(arguments);
    json_decref(name);
}

/* Other items record what another provider's hosted tools did, and are left out. */
static void read_item(Translation *to, const Fields *item) {
    if (!field_text(item, "type") || field_is(item, "type", "message"))
        read_message(to, item);
    else if (field_is(item, "type", "reasoning"))
        read_reasoning(to, item);
    else if (field_is(item, "type", "function_call") || field_is(item, "type", "custom_tool_call"))
        read_call(to, item, field_is(item, "type", "custom_tool_call"));
    else if (field_is(item, "type", "function_call_output") ||
             field_is(item, "type", "custom_tool_call_output"))
        add_content(translation_add_result(to, field_text(item, "call_id")), item, "output");
    else if (field_is(item, "type", "item_reference"))
        field_mismatch(item, "type", "the item itself, as this server stores none");
}

static void read_history(Translation *to, const Fields *fields) {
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

/* The grammar is shown to the model, and not enforced. */
static json_t *custom_parameters(const Fields *tool) {
    Fields format = field_object(tool, "format");
    const char *grammar = field_string(&format, "definition");
    json_t *description =
        grammar ? json_sprintf("Raw text in this grammar:\n%s", grammar) : json_string("Raw text");
    return json_pack("{ss s{s{ss so}} s[s]}", "type", "object", "properties", "input", "type", "string",
                     "description", description, "required", "input");
}

/* Hosted tools, such as web_search, are left out rather than refused: Codex offers them unasked. */
static void read_tool(Translation *to, const Fields *tool, json_t *space, json_t *known) {
    bool is_custom = field_is(tool, "type", "custom");
    if (!field_required_text(tool, "type") || !(is_custom || field_is(tool, "type", "function"))) return;
    json_t *name = model_name(space, tool);
    if (!name) return;
    json_t *parameters =
        is_custom ? custom_parameters(tool) : json_incref(field_object(tool, "parameters").object);
    translation_add_tool(to, name, field_text(tool, "description"), parameters,
                         field_bool(tool, "strict", false));
    json_object_set_new(
        known, json_string_value(name),
        json_pack("{sO sO* sb}", "name", field_value(tool, "name"), "namespace", space, "custom", is_custom));
    json_decref(parameters);
    json_decref(name);
}

static void read_tools(Translation *to, const Fields *fields, json_t *known) {
    for (Items tools = items_of(fields, "tools"); items_next(&tools);) {
        read_tool(to, &tools.item, NULL, known);
        if (!field_is(&tools.item, "type", "namespace")) continue;
        json_t *space = field_required_text(&tools.item, "name");
        /* The name is repeated for each member, so its size multiplies. */
        if (json_string_length(space) > MAX_NAMESPACE_BYTES)
            field_mismatch(&tools.item, "name", "at most 256 bytes");
        for (Items members = items_of(&tools.item, "tools"); items_next(&members);)
            read_tool(to, &members.item, space, known);
    }
}

static void read_tool_choice(Translation *to, const Fields *fields) {
    json_t *given = field_value(fields, "tool_choice");
    if (!json_is_object(given)) {
        /* Codex says "auto" even when it has no tools. */
        if (!field_is(fields, "tool_choice", "auto")) translation_set(to, "tool_choice", json_incref(given));
        return;
    }
    Fields choice = field_object(fields, "tool_choice");
    if (!field_is(&choice, "type", "function") && !field_is(&choice, "type", "custom"))
        field_mismatch(&choice, "type", "function or custom");
    json_t *name = model_name(field_text(&choice, "namespace"), &choice);
    translation_name_tool(to, name);
    json_decref(name);
}

static void read_format(Translation *to, const Fields *fields) {
    Fields text = field_object(fields, "text"), format = field_object(&text, "format");
    if (field_is(&format, "type", "json_schema"))
        translation_set_schema(to, field_value(&format, "schema"));
    else
        translation_set(to, "response_format", json_incref(format.object));
}

static void refuse_state(const Fields *fields) {
    static const char *const stored[] = {"previous_response_id", "conversation", "prompt"};
    static const char *const unsupported[] = {"background", NULL};
    for (size_t i = 0; i < COUNT_OF(stored); i++)
        if (field_value(fields, stored[i]))
            refusal_set_field(fields->refusal, stored[i],
                              "this server stores nothing; send the whole history in `input`");
    fields_refuse_unsupported(fields, unsupported);
    if (field_int(fields, "top_logprobs", 0, INT32_MAX, 0))
        refusal_set_field(fields->refusal, "top_logprobs", "use /v1/chat/completions for logprobs");
}

static json_t *fields_to_echo(const Fields *fields) {
    json_t *echo =
        json_pack("{sn sn sn sn sn s[] ss sb}", "instructions", "max_output_tokens", "metadata", "reasoning",
                  "text", "tools", "tool_choice", "auto", "parallel_tool_calls", true);
    for (void *at = json_object_iter(echo); at; at = json_object_iter_next(echo, at)) {
        json_t *given = field_value(fields, json_object_iter_key(at));
        if (given) json_object_iter_set(echo, at, given);
    }
    return echo;
}

bool responses_read(Request *request, const Fields *fields) {
    static const Renaming names[] = {{"messages", "input"},
                                     {"max_tokens", "max_output_tokens"},
                                     {"reasoning_effort", "reasoning.effort"},
                                     {"response_format", "text.format"},
                                     {0}};
    json_t *known = json_object();
    request->remembered = json_pack("{so so}", "echo", fields_to_echo(fields), "tools", known);
    Translation to = translation_begin(fields);
    refuse_state(fields);
    read_history(&to, fields);
    read_tools(&to, fields, known);
    read_tool_choice(&to, fields);
    read_format(&to, fields);
    Fields reasoning = field_object(fields, "reasoning");
    translation_set(&to, "reasoning_effort", json_incref(field_text(&reasoning, "effort")));
    translation_set(&to, "max_tokens", json_incref(field_value(fields, "max_output_tokens")));
    bool ok = translation_read(&to, request, names);
    translation_free(&to);
    return ok;
}
