/* From a body of the Responses format to one of Chat Completions. */
#include <stdatomic.h>

#include "base/log.h"
#include "base/memory.h"
#include "server/formats/items.h"
#include "server/formats/responses.h"
#include "server/formats/responses_input.h"

enum { MAX_NAMESPACE_BYTES = 256 };

/* The client would run these, and wait for calls that the model cannot know how to make. */
static bool is_built_into_client(const Fields *tool) {
    static const char *const types[] = {"shell", "local_shell", "apply_patch", "computer",
                                        "computer_use_preview"};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (field_is(tool, "type", types[i])) return true;
    return false;
}

/* Hosted tools, such as web_search, are left out rather than refused: Codex offers them unasked. */
static void leave_out(const Fields *tool) {
    static atomic_flag told = ATOMIC_FLAG_INIT;
    if (is_built_into_client(tool))
        field_mismatch(tool, "type", "a function or a custom tool, as the model knows none of the API's own");
    else if (!atomic_flag_test_and_set(&told))
        log_warning(
            "A request offers the hosted tool '%.40s'. This server runs none, so the model is not told of it",
            json_string_value(field_value(tool, "type")));
}

/* A new string of both, or of the one that is not NULL. */
static json_t *paragraphs(json_t *first, json_t *second) {
    if (!first || !second) return json_incref(first ? first : second);
    return json_pack("s%++%", json_string_value(first), json_string_length(first), "\n\n",
                     json_string_value(second), json_string_length(second));
}

/* `preface`, which may be NULL, goes before the tool's description. False if the tool is not added. */
static bool read_tool(Translation *to, const Fields *tool, json_t *space, json_t *preface, json_t *known) {
    bool is_custom = field_is(tool, "type", "custom");
    if (!field_required_text(tool, "type")) return false;
    if (!is_custom && !field_is(tool, "type", "function")) {
        leave_out(tool);
        return false;
    }
    json_t *name = responses_tool_name(space, tool);
    if (!name || json_object_get(known, json_string_value(name))) { /* a search may find a tool again */
        json_decref(name);
        return false;
    }
    json_t *description = paragraphs(preface, field_text(tool, "description"));
    Fields format = field_object(tool, "format");
    if (is_custom)
        translation_add_custom_tool(to, name, description, field_text(&format, "definition"));
    else
        translation_add_tool(to, name, description, field_object(tool, "parameters").object,
                             field_bool(tool, "strict", false));
    json_object_set_new(
        known, json_string_value(name),
        json_pack("{sO sO* sb}", "name", field_value(tool, "name"), "namespace", space, "custom", is_custom));
    json_decref(description);
    json_decref(name);
    return true;
}

static void read_tools(Translation *to, const Fields *fields, json_t *known) {
    for (Items tools = items_of(fields, "tools"); items_next(&tools);) {
        if (!field_is(&tools.item, "type", "namespace")) {
            read_tool(to, &tools.item, NULL, NULL, known);
            continue;
        }
        json_t *space = field_required_text(&tools.item, "name");
        /* The name is repeated for each member, so its size multiplies. */
        if (json_string_length(space) > MAX_NAMESPACE_BYTES)
            field_mismatch(&tools.item, "name", "at most 256 bytes");
        json_t *preface = field_text(&tools.item, "description");
        for (Items members = items_of(&tools.item, "tools"); items_next(&members);)
            if (read_tool(to, &members.item, space, preface, known)) preface = NULL;
    }
}

/* Hosted tools are left out here too. */
static void read_allowed_tools(Translation *to, const Fields *choice) {
    json_t *allowed = json_array();
    for (Items tools = items_of(choice, "tools"); items_next(&tools);) {
        if (!field_is(&tools.item, "type", "function") && !field_is(&tools.item, "type", "custom")) continue;
        json_t *name = responses_tool_name(field_text(&tools.item, "namespace"), &tools.item);
        json_array_append_new(allowed, json_pack("{s{so*}}", "function", "name", name));
    }
    translation_set(
        to, "tool_choice",
        json_pack("{s{sO* so}}", "allowed_tools", "mode", field_value(choice, "mode"), "tools", allowed));
}

static void read_tool_choice(Translation *to, const Fields *fields) {
    json_t *given = field_value(fields, "tool_choice");
    if (!json_is_object(given)) {
        translation_set(to, "tool_choice", json_incref(given));
        return;
    }
    Fields choice = field_object(fields, "tool_choice");
    if (field_is(&choice, "type", "allowed_tools")) {
        read_allowed_tools(to, &choice);
        return;
    }
    if (!field_is(&choice, "type", "function") && !field_is(&choice, "type", "custom"))
        field_mismatch(&choice, "type", "function, custom or allowed_tools");
    json_t *name = responses_tool_name(field_text(&choice, "namespace"), &choice);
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

static void read_effort(Translation *to, const Fields *fields) {
    Fields reasoning = field_object(fields, "reasoning");
    translation_set(to, "reasoning_effort", json_incref(field_text(&reasoning, "effort")));
}

/* Items of the input that add to the request's own fields, or replace them. */
static void read_changes(Translation *to, const Fields *fields, json_t *known) {
    if (!json_is_array(field_value(fields, "input"))) return;
    for (Items items = items_of(fields, "input"); items_next(&items);) {
        const Fields *item = &items.item;
        if (field_is(item, "type", "additional_tools") || field_is(item, "type", "tool_search_output"))
            read_tools(to, item, known);
        if (!field_is(item, "type", "configuration_update")) continue;
        if (field_value(item, "tools"))
            field_mismatch(item, "tools",
                           "nothing; send the tools at the top, or in an additional_tools item");
        read_effort(to, item);
        read_format(to, item);
    }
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
                                     {"tool_choice.allowed_tools.mode", "tool_choice.mode"},
                                     {0}};
    json_t *known = json_object();
    request->remembered = json_pack("{so so}", "echo", fields_to_echo(fields), "tools", known);
    Translation to = translation_begin(fields);
    refuse_state(fields);
    responses_read_input(&to, fields);
    read_tools(&to, fields, known);
    read_tool_choice(&to, fields);
    read_format(&to, fields);
    read_effort(&to, fields);
    read_changes(&to, fields, known);
    translation_set(&to, "max_tokens", json_incref(field_value(fields, "max_output_tokens")));
    bool ok = translation_read(&to, request, names);
    translation_free(&to);
    return ok;
}
