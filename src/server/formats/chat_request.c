#include "server/formats/chat_request.h"

#include <string.h>

#include "chat/template.h"
#include "server/constraints/restriction.h"
#include "server/constraints/structured.h"
#include "server/formats/chat_prompt.h"

static const json_t *function_name(const json_t *tool) {
    return json_object_get(json_object_get(tool, "function"), "name");
}

static const CallMarkup *suggested_calls(const ServerOptions *server) {
    return server->chat_template ? chat_template_calls(server->chat_template) : NULL;
}

/* Without a parser the calls would come back as text, and an agent would stall without saying why. */
static bool check_auto(const ServerOptions *server, const Fields *fields) {
    if (server->auto_tool_choice) return true;
    const CallMarkup *calls = server->calls ? server->calls : suggested_calls(server);
    return refuse_field(fields->refusal, "tool_choice",
                        "\"auto\", the default with `tools`, needs a server started with "
                        "--enable-auto-tool-choice --tool-call-parser %s",
                        calls ? calls->name : "NAME");
}

static bool read_tool_choice(Request *request, const Fields *fields) {
    const json_t *tools = field_value(fields, "tools"), *choice = field_value(fields, "tool_choice");
    if (tools && !json_array_size(tools))
        return refuse_field(fields->refusal, "tools",
                            "expected an array of at least one tool; or leave it out");
    if (choice ? json_is_word(choice, "none") : !tools) return true;
    if (!tools)
        return refuse_field(fields->refusal, "tool_choice", "only \"none\" is allowed without `tools`");
    if (!choice || json_is_word(choice, "auto")) {
        request->tool_choice = TOOL_CHOICE_AUTO;
        return check_auto(request->server, fields);
    }
    request->tool_choice = json_is_string(function_name(choice)) ? TOOL_CHOICE_NAMED : TOOL_CHOICE_REQUIRED;
    return request->tool_choice == TOOL_CHOICE_NAMED || json_is_word(choice, "required") ||
           refuse_field(fields->refusal, "tool_choice",
                        "expected \"none\", \"auto\", \"required\" or "
                        "{\"type\": \"function\", \"function\": {\"name\": ...}}");
}

static bool find_named_tool(Request *request, const Fields *fields) {
    if (request->tool_choice != TOOL_CHOICE_NAMED) return true;
    const json_t *name = function_name(field_value(fields, "tool_choice")), *tools = request->parsing.tools;
    for (size_t i = 0; !request->named_tool && i < json_array_size(tools); i++)
        if (json_equal(name, function_name(json_array_get(tools, i))))
            request->named_tool = json_array_get(tools, i);
    return request->named_tool ||
           refuse_field(fields->refusal, "tool_choice", "the tool `%.200s` is not in `tools`",
                        json_string_value(name));
}

/* A forced call needs some markup, even on a server that was told of none. */
static const CallMarkup *choose_calls(const Request *request) {
    const ServerOptions *server = request->server;
    if (server->calls || request->tool_choice == TOOL_CHOICE_NONE) return server->calls;
    Error error;
    return suggested_calls(server) ? suggested_calls(server) : call_markup_find("hermes", &error);
}

static void set_up_parsing(Request *request, const Fields *fields, const Conversation *conversation,
                           const Buffer *prompt) {
    ParserOptions *parsing = &request->parsing;
    parsing->calls = choose_calls(request);
    parsing->thinking = request->server->thinking;
    if (!parsing->thinking && parsing->calls) parsing->thinking = parsing->calls->thinking;
    if (request->tool_choice != TOOL_CHOICE_NONE) parsing->tools = json_incref(conversation->tools);
    parsing->single_call = !field_bool(fields, "parallel_tool_calls", true);
    parsing->drop_reasoning = !field_bool(fields, "include_reasoning", true);

    Buffer continued = {0};
    if (field_bool(fields, "continue_final_message", false)) conversation_last_text(conversation, &continued);
    parsing->continues = continued.size;
    parsing->opening = parser_opening(parsing->thinking, buffer_text(prompt), prompt->size, continued.data);
    buffer_free(&continued);
}

bool chat_request_read(Request *request, const Fields *fields) {
    const ServerOptions *server = request->server;
    request->is_chat = true;
    if (!fields_ok(fields) || !read_tool_choice(request, fields)) return false;
    bool without_tools = server->exclude_tools_when_none && request->tool_choice == TOOL_CHOICE_NONE;
    Conversation conversation;
    Buffer prompt = {0};
    bool ok = chat_prompt_read(server, fields, without_tools, &conversation, &prompt);
    if (ok) set_up_parsing(request, fields, &conversation, &prompt);
    conversation_free(&conversation);
    ok = ok && fields_ok(fields) && find_named_tool(request, fields) &&
         restriction_read_budget(request, fields) &&
         request_add_text(request, fields, "messages", buffer_text(&prompt), prompt.size) &&
         structured_read(request, fields);
    buffer_free(&prompt);
    return ok;
}
