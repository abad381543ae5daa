#include "server/formats/thinking.h"

#include "server/formats/items.h"

static Wish read_wish(const Fields *fields, const char *name, Wish fallback) {
    if (!field_value(fields, name)) return fallback;
    return field_bool(fields, name, false) ? WISH_YES : WISH_NO;
}

/* A field that is a boolean for some clients and an object for others. A boolean has no fields. */
static Fields settings_of(const Fields *fields, const char *name) {
    return json_is_boolean(field_value(fields, name)) ? (Fields){.refusal = fields->refusal}
                                                      : field_object(fields, name);
}

void thinking_read(PromptOptions *options, const Fields *fields) {
    /* OpenRouter's is `reasoning`, Anthropic's and Z.ai's `thinking`, and Qwen's `enable_thinking`. */
    Fields reasoning = settings_of(fields, "reasoning"), thinking = settings_of(fields, "thinking");
    Wish wish = reasoning.object ? read_wish(&reasoning, "enabled", WISH_NONE)
                                 : read_wish(fields, "reasoning", WISH_NONE);
    if (!thinking.object) wish = read_wish(fields, "thinking", wish);
    if (field_text(&thinking, "type")) wish = field_is(&thinking, "type", "disabled") ? WISH_NO : WISH_YES;
    options->thinking = read_wish(fields, "enable_thinking", wish);

    options->reasoning_effort = field_string(fields, "reasoning_effort");
    if (!options->reasoning_effort) options->reasoning_effort = field_string(&reasoning, "effort");

    if (field_is(&reasoning, "context", "all_turns")) options->keep_reasoning = WISH_YES;
    if (field_is(&reasoning, "context", "current_turn")) options->keep_reasoning = WISH_NO;
    Wish clears = read_wish(&thinking, "clear_thinking", WISH_NONE);
    if (clears) options->keep_reasoning = clears == WISH_YES ? WISH_NO : WISH_YES;
}

bool thinking_is_included(const Fields *fields) {
    Fields reasoning = settings_of(fields, "reasoning");
    return field_bool(fields, "include_reasoning", !field_bool(&reasoning, "exclude", false));
}

json_t *thinking_other_budget(const Fields *fields) {
    Fields reasoning = settings_of(fields, "reasoning"), thinking = settings_of(fields, "thinking");
    if (field_is(&thinking, "type", "disabled")) return NULL;
    json_t *budget = field_value(&thinking, "budget_tokens");
    if (!budget) budget = field_value(&reasoning, "max_tokens");
    return budget ? budget : field_value(fields, "thinking_budget");
}
