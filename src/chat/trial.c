#include "chat/trial.h"

#include <string.h>

#include "base/memory.h"

// clang-format off
#define TWO_CALLS CALLS(CALL("call12345", "f") ", " CALL("call67890", "f")) ", " RESULT("call12345", "")
static const char
    call_sample[] = "[" QUESTION ", " CALLS(CALL("call12345", "sample-second")) ", " RESULT("call12345", "") "]",
    result_sample[] = "[" QUESTION ", " CALLS(CALL("call12345", "f")) ", " RESULT("call12345", "sample-second") "]",
    text_beside_call_sample[] = "[" QUESTION ", " SAYS("assistant", "sample-second") ", \"tool_calls\": ["
                                CALL("call12345", "f") "]}, " RESULT("call12345", "") "]",
    first_system_sample[] = "[" SAYS("system", "sample-first") "}, " SAYS("user", "sample-second") "}]",
    late_system_sample[] = "[" QUESTION ", " SAYS("system", "sample-second") "}]",
    parallel_sample[] = "[" QUESTION ", " TWO_CALLS ", " RESULT("call67890", "sample-second") "]",
    reused_id_sample[] = "[" QUESTION ", " TWO_CALLS ", " RESULT("call67890", "") ", "
                         CALLS(CALL("call67890", "f")) ", " RESULT("call67890", "sample-second") "]";
// clang-format on

/* Takes the references to `messages` and `extra`. */
static bool render(const Trial *trial, json_t *messages, json_t *extra, Buffer *prompt) {
    json_t *all = json_copy((json_t *)trial->variables);
    json_object_update_new(all, extra);
    json_object_set_new(all, "add_generation_prompt", json_true());
    json_object_set_new(all, "messages", dialect_spell(trial->dialect, messages, NULL));
    Error error;
    bool ok = jinja_render(trial->template, all, prompt, &error);
    json_decref(all);
    json_decref(messages);
    return ok;
}

bool trial_render(const Trial *trial, const char *sample, json_t *extra, Buffer *prompt) {
    return render(trial, json_loads(sample, 0, NULL), extra, prompt);
}

typedef enum { SHOWN, DROPPED, REFUSED } Outcome;

static Outcome try_messages(const Trial *trial, json_t *messages) {
    Buffer prompt = {0};
    bool ok = render(trial, messages, NULL, &prompt);
    const char *first = strstr(buffer_text(&prompt), "sample-first");
    Outcome outcome = !ok ? REFUSED : first && strstr(first, "sample-second") ? SHOWN : DROPPED;
    buffer_free(&prompt);
    return outcome;
}

bool trial_shows(const Trial *trial, const char *sample) {
    return try_messages(trial, json_loads(sample, 0, NULL)) == SHOWN;
}

bool trial_differs(const Trial *trial, json_t *first, json_t *second) {
    Buffer one = {0}, other = {0};
    bool ok = trial_render(trial, "[" QUESTION "]", first, &one);
    ok &= trial_render(trial, "[" QUESTION "]", second, &other);
    bool differs = !ok || strcmp(buffer_text(&one), buffer_text(&other)) != 0;
    buffer_free(&one);
    buffer_free(&other);
    return differs;
}

bool trial_quotes(const Trial *trial, const char *word) {
    char *single = xasprintf("'%s'", word), *twice = xasprintf("\"%s\"", word);
    bool found = strstr(trial->source, single) || strstr(trial->source, twice);
    free(single);
    free(twice);
    return found;
}

/* What the template would drop or refuse is moved, if that makes it show. */
static void find_what_is_dropped(Trial *trial) {
    Dialect *dialect = &trial->dialect;
    if (!trial_shows(trial, first_system_sample)) {
        dialect->system_as_user = true;
        dialect->system_as_user = trial_shows(trial, first_system_sample);
    }
    if (!trial_shows(trial, result_sample)) {
        dialect->results_as_user = true;
        dialect->results_as_user = trial_shows(trial, result_sample);
    }
    if (!trial_shows(trial, call_sample)) {
        dialect->calls_as_text = call_markup_default();
        if (!trial_shows(trial, call_sample)) dialect->calls_as_text = NULL;
    }
    if (!trial_shows(trial, text_beside_call_sample)) {
        dialect->hides_text_beside_calls = true;
        dialect->hides_text_beside_calls = trial_shows(trial, text_beside_call_sample);
    }
}

static json_t *lists(bool with_tools, bool with_documents) {
    json_t *all = json_pack("{s[{ss s{ss ss s{ss s{}}}}] s[{ss ss}]}", "tools", "type", "function",
                            "function", "name", "f", "description", "d", "parameters", "type", "object",
                            "properties", "documents", "title", "t", "text", "d");
    if (!with_tools) json_object_del(all, "tools");
    if (!with_documents) json_object_del(all, "documents");
    return all;
}

/* Command A's default template reads `tools`, and shows them nowhere. */
static void find_hidden_lists(Trial *trial) {
    for (int documents = 0; documents < 2; documents++)
        trial->dialect.hides_tools[documents] =
            !trial_differs(trial, lists(false, documents), lists(true, documents));
    trial->dialect.hides_documents = !trial_differs(trial, lists(false, false), lists(false, true));
}

void trial_find_dialect(Trial *trial, ContentFormat format) {
    Dialect *dialect = &trial->dialect;
    *dialect = (Dialect){
        .parts = format == CONTENT_FORMAT_AUTO
                     ? jinja_loops_over_field(trial->template, "messages", "content")
                     : format == CONTENT_FORMAT_OPENAI,
        .developer = trial_quotes(trial, "developer"),
        .late_system = true,
        .parallel_calls = true,
        .plans = strstr(trial->source, "tool_plan"),
    };
    /* Most templates garble or drop a tool's result unless it is a string, whatever they do with other
     * content. A few loop over it, and would print a string letter by letter. Only a trial tells. */
    if (dialect->parts && !trial_shows(trial, result_sample)) {
        dialect->tool_parts = true;
        dialect->tool_parts = trial_shows(trial, result_sample);
    }
    dialect->late_system = trial_shows(trial, late_system_sample);
    dialect->parallel_calls = trial_shows(trial, parallel_sample) || !trial_shows(trial, result_sample);
    dialect->unique_ids = trial_shows(trial, parallel_sample) && !trial_shows(trial, reused_id_sample);
    find_what_is_dropped(trial);
    find_hidden_lists(trial);
}

bool trial_shows_role(const Trial *trial, const json_t *role) {
    json_t *messages = json_loads(late_system_sample, 0, NULL);
    json_object_set(json_array_get(messages, 1), "role", (json_t *)role);
    return try_messages(trial, messages) != DROPPED;
}

void trial_render_roles(const Trial *trial, Buffer *prompt) {
    trial_render(trial, first_system_sample, NULL, prompt);
    trial_render(trial, result_sample, NULL, prompt);
}
