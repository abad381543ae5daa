#include "cli/serve/line_check.h"

#include <string.h>

#include "cli/serve/defaults.h"
#include "cli/serve/network.h"
#include "cli/serve/parsers.h"

enum { COMPILE_SECONDS = 30, MAX_COMPILE_SECONDS = 86400 };

/* Its other keys name the reasoning parser, or choose among vLLM's grammar libraries. */
bool serve_read_structured_config(const Flags *flags, ServerOptions *server, Error *error) {
    int compact = 0, thinking = 0;
    json_int_t seconds = COMPILE_SECONDS;
    json_t *config = flags_json(flags, "structured-outputs-config");
    if (config && json_unpack(config, "{s?b s?b s?I}", "disable_any_whitespace", &compact,
                              "enable_in_reasoning", &thinking, "compile_seconds", &seconds) != 0)
        return error_set(error,
                         "--structured-outputs-config: expected an object in which disable_any_whitespace "
                         "and enable_in_reasoning are true or false, and compile_seconds is a whole number");
    if (seconds < 1 || seconds > MAX_COMPILE_SECONDS)
        return error_set(error, "--structured-outputs-config: compile_seconds is %lld; expected 1 to %d",
                         seconds, MAX_COMPILE_SECONDS);
    server->compile_seconds = (int)seconds;
    server->compact_json = compact;
    server->constrain_thinking = thinking;
    return true;
}

static bool is_name(const char *parser) { return parser && *parser && strcmp(parser, "auto") != 0; }

static void check_parsers(const Flags *flags, Faults *faults) {
    Error fault;
    const char *thinking = reasoning_parser_name(flags), *calls = flags_text(flags, "tool-call-parser");
    if (is_name(thinking) && !thinking_markup_find(thinking, &fault))
        error_format(faults_add(faults), "--reasoning-parser: %s", fault.message);
    if (is_name(calls) && !call_markup_find(calls, &fault))
        error_format(faults_add(faults), "--tool-call-parser: %s", fault.message);
}

void serve_check_line(const Flags *flags, bool will_serve, Faults *faults) {
    Error fault;
    network_check(flags, faults);
    check_parsers(flags, faults);
    if (!defaults_check(flags, &fault)) *faults_add(faults) = fault;
    if (!serve_read_structured_config(flags, &(ServerOptions){0}, &fault)) *faults_add(faults) = fault;
    if (flags_bool(flags, "enable-log-outputs") && !flags_bool(flags, "enable-log-requests"))
        error_format(faults_add(faults), "--enable-log-outputs needs --enable-log-requests");
    const json_t *names = flags_json(flags, "served-model-name");
    for (size_t i = 0; i < json_array_size(names); i++)
        if (json_is_word(json_array_get(names, i), ""))
            error_format(faults_add(faults), "--served-model-name cannot be empty");
    if (flags_bool(flags, "enable-auto-tool-choice") && !flags_given(flags, "tool-call-parser") &&
        (!will_serve || faults->count))
        error_format(faults_add(faults), "--enable-auto-tool-choice needs --tool-call-parser; auto takes the "
                                         "one that fits the chat template");
}
