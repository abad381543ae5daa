#include "server/formats/chat_request.h"

#include <stdatomic.h>
#include <string.h>

#include "base/log.h"
#include "chat/template.h"
#include "server/constraints/restriction.h"
#include "server/constraints/structured.h"
#include "server/formats/chat_prompt.h"
#include "server/formats/items.h"
#include "server/formats/thinking.h"

static const json_t *function_name(const json_t *tool) {
    const json_t *function = json_object_get(tool, "function");
    return json_object_get(function ? function : json_object_get(tool, "custom"), "name");
}

/* Without a parser the calls would come back as text, and an agent would stall without saying why. */
static bool check_auto(const ServerOptions *server, const Fields *fields) {
    if (server->auto_tool_choice) return true;
    return refuse_field(fields->refusal, "tool_choice",
                        "\"auto\", the default with `tools`, needs a server started with "
                        "--enable-auto-tool-choice --tool-call-parser %s",
                        chat_prompt_calls(server)->name);
}

/* The {"mode", "tools"} of a choice that narrows the tools; or none. */
static Fields allowed_tools(const Fields *fields) {
    Fields choice = {.object = field_value(fields, "tool_choice"), .refusal = fields->refusal};
    Fields allowed = field_object(&choice, "allowed_tools");
    allowed.path = "tool_choice.allowed_tools";
    return allowed;
}

/* Agents turn tools off with an empty list, and may still say "auto". */
static bool read_tool_choice(Request *request, const Fields *fields) {
    const json_t *tools = field_value(fields, "tools"), *choice = field_value(fields, "tool_choice");
    if (tools && !json_is_array(tools)) return field_mismatch(fields, "tools", "an array");
    Fields allowed = allowed_tools(fields);
    bool has_tools = json_array_size(tools);
    if (allowed.object) {
        if (!field_is(&allowed, "mode", "auto") && !field_is(&allowed, "mode", "required"))
            return field_mismatch(&allowed, "mode", "auto or required");
        choice = field_value(&allowed, "mode");
        has_tools = json_array_size(items_of(&allowed, "tools").list);
    }
    if (json_is_word(choice, "none")) return true;
    if (!choice || json_is_word(choice, "auto")) {
        request->tool_choice = has_tools ? TOOL_CHOICE_AUTO : TOOL_CHOICE_NONE;
        return !has_tools || check_auto(request->server, fields);
    }
    request->tool_choice = json_is_string(function_name(choice)) ? TOOL_CHOICE_NAMED : TOOL_CHOICE_REQUIRED;
    if (request->tool_choice != TOOL_CHOICE_NAMED && !json_is_word(choice, "required"))
        return refuse_field(fields->refusal, "tool_choice",
                            "expected \"none\", \"auto\", \"required\", allowed_tools or "
                            "{\"type\": \"function\", \"function\": {\"name\": ...}}");
    return has_tools ||
           refuse_field(fields->refusal, "tool_choice", "a call cannot be forced without `tools`");
}

/* A new object of the tools by their names. Of two with one name it has the first, as the parser does. */
static json_t *index_tools(const json_t *tools) {
    json_t *index = json_object();
    for (size_t i = json_array_size(tools); i--;) {
        json_t *tool = json_array_get(tools, i);
        json_object_set(index, json_string_value(function_name(tool)), tool);
    }
    return index;
}

static json_t *find_chosen(const json_t *index, const json_t *choice, Refusal *refusal) {
    const char *name = json_string_value(function_name(choice));
    json_t *tool = name ? json_object_get(index, name) : NULL;
    if (!tool)
        refusal_set_field(refusal, "tool_choice", "the tool `%.200s` is not in `tools`", name ? name : "");
    return tool;
}

/* All tools stay in the prompt, so that the prefix cache keeps hitting. */
static void narrow_tools(Request *request, const json_t *index, const Fields *allowed) {
    json_t *chosen = json_object(), *tools = json_array(), *tool;
    for (Items items = items_of(allowed, "tools"); items_next(&items);) {
        tool = find_chosen(index, items.item.object, allowed->refusal);
        if (tool) json_object_set(chosen, json_string_value(function_name(tool)), tool);
    }
    const char *name;
    json_object_foreach(chosen, name, tool) json_array_append(tools, tool);
    json_decref(chosen);
    json_decref(request->parsing.tools);
    request->parsing.tools = tools;
    request->only_listed_tools = true;
}

static bool find_chosen_tools(Request *request, const Fields *fields) {
    Fields allowed = allowed_tools(fields);
    bool narrows = allowed.object && request->tool_choice != TOOL_CHOICE_NONE;
    if (!narrows && request->tool_choice != TOOL_CHOICE_NAMED) return true;
    json_t *index = index_tools(request->parsing.tools);
    if (narrows)
        narrow_tools(request, index, &allowed);
    else
        request->named_tool = find_chosen(index, field_value(fields, "tool_choice"), fields->refusal);
    json_decref(index);
    return fields_ok(fields);
}

static void set_up_parsing(Request *request, const Fields *fields, const Conversation *conversation,
                           const Buffer *prompt) {
    ParserOptions *parsing = &request->parsing;
    parsing->calls = request->tool_choice == TOOL_CHOICE_NONE ? request->server->calls
                                                              : chat_prompt_calls(request->server);
    parsing->thinking = request->server->thinking;
    if (!parsing->thinking && parsing->calls) parsing->thinking = parsing->calls->thinking;
    if (request->tool_choice != TOOL_CHOICE_NONE) parsing->tools = json_incref(conversation->tools);
    parsing->single_call = !field_bool(fields, "parallel_tool_calls", true);
    parsing->drop_reasoning = !thinking_is_included(fields);

    Buffer continued = {0};
    if (field_bool(fields, "continue_final_message", false)) conversation_last_text(conversation, &continued);
    parsing->continues = continued.size;
    parsing->opening = parser_opening(parsing->thinking, buffer_text(prompt), prompt->size, continued.data);
    buffer_free(&continued);
}

/* Agents always send a budget. Where nothing is parsed as thinking, there is nothing for it to limit. */
static bool read_budget(Request *request, const Fields *fields) {
    if (request->parsing.thinking && !field_value(fields, "thinking_token_budget"))
        json_object_set(fields->object, "thinking_token_budget", thinking_other_budget(fields));
    return restriction_read_budget(request, fields);
}

static void tell_of_lost_reasoning(const Rendering *prompt) {
    static atomic_flag told = ATOMIC_FLAG_INIT;
    if (prompt->would_keep_reasoning && !atomic_flag_test_and_set(&told))
        log_warning(
            "The chat template dropped the reasoning before a user's follow-up, so the prefix cache misses "
            "from there on. To keep it, add --default-chat-template-kwargs '%s'",
            prompt->would_keep_reasoning);
}

bool chat_request_read(Request *request, const Fields *fields) {
    request->is_chat = true;
    if (!fields_ok(fields) || !read_tool_choice(request, fields)) return false;
    Conversation conversation;
    Rendering prompt;
    bool ok = chat_prompt_read(request->server, fields, &conversation, &prompt);
    if (ok) set_up_parsing(request, fields, &conversation, &prompt.text);
    conversation_free(&conversation);
    ok = ok && fields_ok(fields) && find_chosen_tools(request, fields) && read_budget(request, fields) &&
         request_add_rendering(request, fields, "messages", &prompt) && structured_read(request, fields);
    if (ok) tell_of_lost_reasoning(&prompt);
    rendering_free(&prompt);
    return ok;
}
