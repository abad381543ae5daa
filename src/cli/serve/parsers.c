#include "cli/serve/parsers.h"

#include <string.h>

#include "base/log.h"
#include "chat/template.h"

const char *reasoning_parser_name(const Flags *flags) {
    const char *name = flags_text(flags, "reasoning-parser");
    if (!name || !*name)
        name = json_string_value(
            json_object_get(flags_json(flags, "structured-outputs-config"), "reasoning_parser"));
    return name && *name ? name : NULL;
}

static void suggest(const ServerOptions *server, const ThinkingMarkup *thinking, const CallMarkup *calls) {
    Buffer missing = {0};
    if (!server->auto_tool_choice && (server->calls || calls))
        buffer_puts(&missing, " --enable-auto-tool-choice");
    if (!server->calls && calls) buffer_printf(&missing, " --tool-call-parser %s", calls->name);
    if (!server->thinking && thinking && !(server->calls && server->calls->thinking))
        buffer_printf(&missing, " --reasoning-parser %s", thinking->name);
    if (missing.size) log_info("To parse what this chat template teaches the model, add%s", missing.data);
    buffer_free(&missing);

    /* GLM's two parsers read each other's calls. */
    if (server->calls && calls && server->calls != calls &&
        !(calls->style == CALLS_TAGGED && server->calls->style == CALLS_TAGGED))
        log_warning("--tool-call-parser is %s, but the chat template teaches the calls of %s",
                    server->calls->name, calls->name);
}

bool parsers_choose(ServerOptions *server, const Flags *flags, const ChatTemplate *chat, Error *error) {
    const char *thinking_name = reasoning_parser_name(flags),
               *calls_name = flags_text(flags, "tool-call-parser");
    const CallMarkup *calls = chat ? chat_template_calls(chat) : NULL;
    const ThinkingMarkup *thinking = chat ? chat_template_thinking(chat) : NULL;
    if (thinking_name && strcmp(thinking_name, "auto") == 0) {
        server->thinking = thinking;
    } else if (thinking_name) {
        server->thinking = thinking_markup_find(thinking_name, error);
        if (!server->thinking) return error_wrap(error, "--reasoning-parser");
    }
    if (flags_is(flags, "tool-call-parser", "auto")) {
        server->calls = calls;
    } else if (calls_name) {
        server->calls = call_markup_find(calls_name, error);
        if (!server->calls) return error_wrap(error, "--tool-call-parser");
    }
    server->auto_tool_choice = flags_bool(flags, "enable-auto-tool-choice");
    if (server->auto_tool_choice && !server->calls && calls_name)
        return error_set(error,
                         "--tool-call-parser is auto, but no parser fits this chat template; name one");
    if (server->auto_tool_choice && !server->calls)
        return error_set(error, "--enable-auto-tool-choice needs --tool-call-parser%s%s",
                         calls ? "; this chat template fits " : "", calls ? calls->name : "");
    suggest(server, thinking, calls);
    return true;
}
