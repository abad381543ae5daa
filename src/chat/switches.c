#include "chat/switches.h"

#include <string.h>

#include "base/memory.h"

static const char *const toggles[] = {"enable_thinking", "reasoning", "thinking"};

enum { NONE, MINIMAL, LOW, MEDIUM, HIGH, XHIGH, MAX_EFFORT, LEVEL_COUNT };
static const char *const levels[LEVEL_COUNT] = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};

static const struct {
    const char *name;
    bool keeps;
    const char *json;
} keepers[] = {{"clear_thinking", false, "{\"clear_thinking\": false}"},
               {"preserve_thinking", true, "{\"preserve_thinking\": true}"}};

static const char question[] = "[" QUESTION "]";
static const char follow_up[] =
    "[" QUESTION
    ", " SAYS("assistant", "so") ", \"reasoning\": \"sample-second\", "
                                 "\"reasoning_content\": \"sample-second\"}, " SAYS("user", "more") "}]";

/* A template may use such a name for something else, so it counts only if it changes a question's prompt. */
static bool is_toggle(const Trial *trial, const char *name) {
    return jinja_reads(trial->template, name) &&
           trial_differs(trial, json_pack("{sb}", name, true), json_pack("{sb}", name, false));
}

static void detect_efforts(const Trial *trial, Switches *switches) {
    if (!jinja_reads(trial->template, "reasoning_effort")) return;
    Buffer prompt = {0};
    json_t *unknown = json_pack("{ss sb}", "reasoning_effort", "sample-effort", toggles[0], true);
    switches->refuses_others = !trial_render(trial, question, unknown, &prompt);
    bool takes_any = strcasestr(buffer_text(&prompt), "sample-effort");
    for (int level = 0; level < LEVEL_COUNT && !takes_any; level++)
        switches->efforts |= (unsigned)trial_quotes(trial, levels[level]) << level;
    buffer_free(&prompt);
}

Switches switches_detect(const Trial *trial) {
    Switches switches = {.keeper = -1};
    for (size_t i = 0; i < COUNT_OF(toggles); i++)
        switches.toggles |= (unsigned)is_toggle(trial, toggles[i]) << i;
    detect_efforts(trial, &switches);
    for (size_t i = 0; i < COUNT_OF(keepers); i++)
        if (jinja_reads(trial->template, keepers[i].name)) switches.keeper = (int)i;
    switches.forgets = switches.keeper >= 0 && !trial_shows(trial, follow_up);
    return switches;
}

/* The nearest level that the template names, and of two the higher. Where it has a default for all other
 * levels, that stands for the side that it does not name: one that knows only "low" gets "high" as it is. */
static const char *known_effort(Switches switches, const char *effort) {
    int level = 0;
    while (level < LEVEL_COUNT && strcmp(effort, levels[level]) != 0) level++;
    if (level == LEVEL_COUNT || switches.efforts >> level & 1) return effort;
    int below = level - 1, above = level + 1;
    while (below > NONE && !(switches.efforts >> below & 1)) below--;
    while (above < LEVEL_COUNT && !(switches.efforts >> above & 1)) above++;
    bool has_below = below > NONE, has_above = above < LEVEL_COUNT;
    if (has_below && has_above) return levels[level - below < above - level ? below : above];
    if (has_above && (switches.refuses_others || above <= LOW)) return levels[above];
    if (has_below && (switches.refuses_others || below >= HIGH)) return levels[below];
    return effort;
}

void switches_apply(Switches switches, const PromptOptions *options, json_t *variables) {
    const char *effort = options->reasoning_effort;
    Wish thinking = options->thinking;
    if (!thinking && effort) thinking = strcmp(effort, levels[NONE]) == 0 ? WISH_NO : WISH_YES;
    for (size_t i = 0; thinking && i < COUNT_OF(toggles); i++)
        if (i == 0 || switches.toggles >> i & 1)
            json_object_set_new(variables, toggles[i], json_boolean(thinking == WISH_YES));
    if (thinking == WISH_NO && !switches.toggles && switches.efforts) {
        /* The model always thinks, so it thinks as little as it can. */
        json_object_set_new(variables, "reasoning_effort", json_string(known_effort(switches, levels[NONE])));
        effort = NULL;
    }
    if (options->keep_reasoning && switches.keeper >= 0)
        json_object_set_new(
            variables, keepers[switches.keeper].name,
            json_boolean(keepers[switches.keeper].keeps == (options->keep_reasoning == WISH_YES)));
    json_object_update(variables, (json_t *)options->kwargs);
    if (effort)
        json_object_set_new(variables, "reasoning_effort", json_string(known_effort(switches, effort)));
}

const char *switches_would_keep(Switches switches, const json_t *variables) {
    if (!switches.forgets || json_object_get(variables, keepers[switches.keeper].name)) return NULL;
    const json_t *messages = json_object_get(variables, "messages");
    bool has_reasoning = false;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *message = json_array_get(messages, i);
        if (has_reasoning && message_has_role(message, "user")) return keepers[switches.keeper].json;
        has_reasoning |= json_string_length(json_object_get(message, "reasoning")) > 0;
    }
    return NULL;
}
