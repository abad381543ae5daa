/* From a body of Anthropic's to one of Chat Completions. */
#include <string.h>

#include "base/memory.h"
#include "chat/results.h"
#include "server/formats/chat_prompt.h"
#include "server/formats/items.h"
#include "server/formats/messages.h"
#include "server/formats/translation.h"

static bool starts_with(const json_t *text, const char *prefix) {
    return json_is_string(text) && strncmp(json_string_value(text), prefix, strlen(prefix)) == 0;
}

/* Claude Code opens its system prompt with a line that differs between requests, and so would defeat the
 * prefix cache from the first page on. */
static void add_system_text(json_t *message, json_t *text) {
    if (!starts_with(text, "x-anthropic-billing-header")) {
        translation_add_text(message, text);
        return;
    }
    const char *all = json_string_value(text);
    size_t skipped = strcspn(all, "\n");
    skipped += strspn(all + skipped, "\r\n");
    json_t *rest = json_stringn_nocheck(all + skipped, json_string_length(text) - skipped);
    translation_add_text(message, rest);
    json_decref(rest);
}

/* Gives the blocks of a field that may also be one string, which is then `*text`. */
static Items blocks_of(const Fields *fields, const char *name, json_t **text) {
    json_t *value = field_value(fields, name);
    *text = json_is_string(value) ? value : NULL;
    return items_of(*text ? &(Fields){.refusal = fields->refusal} : fields, name);
}

static void add_block(json_t *message, const Fields *block);

static void add_content(json_t *message, const Fields *fields) {
    json_t *text;
    for (Items blocks = blocks_of(fields, "content", &text); items_next(&blocks);)
        add_block(message, &blocks.item);
    translation_add_text(message, text);
}

static void add_document(json_t *message, const Fields *block, const Fields *source) {
    translation_add_text(message, field_text(block, "title"));
    translation_add_text(message, field_text(block, "context"));
    if (field_is(source, "type", "text"))
        translation_add_text(message, field_text(source, "data"));
    else if (field_is(source, "type", "content"))
        add_content(message, source);
    else
        translation_add_placeholder(message, "document");
}

static void add_search_result(json_t *message, const Fields *block) {
    translation_add_text(message, field_text(block, "title"));
    translation_add_text(message, field_text(block, "source"));
    add_content(message, block);
}

static void add_block(json_t *message, const Fields *block) {
    Fields source = {.object = field_value(block, "source"), .path = block->path, .refusal = block->refusal};
    const json_t *type = field_required_text(block, "type");
    if (field_is(block, "type", "text"))
        translation_add_text(message, field_required_text(block, "text"));
    else if (field_is(block, "type", "document"))
        add_document(message, block, &source);
    else if (field_is(block, "type", "search_result"))
        add_search_result(message, block);
    else if (field_is(block, "type", "compaction") || field_is(block, "type", "mcp_tool_result"))
        add_content(message, block);
    else if (field_is(block, "type", "tool_reference"))
        translation_add_text(message, field_text(block, "tool_name"));
    else if (type)
        translation_add_placeholder(message, json_string_value(type));
}

/* It stays where it is: moved to the top, each new one would change the whole prompt. */
static void read_system(Translation *to, const Fields *fields, const char *name) {
    json_t *message = translation_add_message(to, "system"), *text;
    for (Items blocks = blocks_of(fields, name, &text); items_next(&blocks);) {
        if (field_is(&blocks.item, "type", "text"))
            add_system_text(message, field_required_text(&blocks.item, "text"));
        else
            add_block(message, &blocks.item);
    }
    add_system_text(message, text);
    if (!json_array_size(json_object_get(message, "content")))
        json_array_remove(to->messages, json_array_size(to->messages) - 1);
}

/* Returns the last of them in the order of their calls, or NULL. */
static json_t *read_results(Translation *to, const Fields *source) {
    size_t first = json_array_size(to->messages);
    json_t *text;
    for (Items blocks = blocks_of(source, "content", &text); items_next(&blocks);) {
        const Fields *block = &blocks.item;
        if (!field_is(block, "type", "tool_result")) continue;
        json_t *message = translation_add_result(to, field_text(block, "tool_use_id"));
        json_object_set_new(message, "is_error", json_boolean(field_bool(block, "is_error", false)));
        add_content(message, block);
    }
    size_t end = json_array_size(to->messages);
    if (end == first) return NULL;
    if (first) results_order(to->messages, first - 1);
    return json_array_get(to->messages, end - 1);
}

/* Results go first, to follow their calls. A reminder that Claude Code sends with them joins the last: as a
 * user's turn it would make templates drop all earlier reasoning, and with it the cached prefix. */
static void read_user(Translation *to, const Fields *source) {
    json_t *result = read_results(to, source), *text;
    json_t *user = result ? NULL : translation_add_message(to, "user");
    for (Items blocks = blocks_of(source, "content", &text); items_next(&blocks);) {
        if (field_is(&blocks.item, "type", "tool_result")) continue;
        if (!user && !starts_with(field_value(&blocks.item, "text"), "<system-reminder>"))
            user = translation_add_message(to, "user");
        add_block(user ? user : result, &blocks.item);
    }
    translation_add_text(user, text);
}

static void read_assistant(Translation *to, const Fields *source) {
    json_t *text;
    translation_assistant(to);
    for (Items blocks = blocks_of(source, "content", &text); items_next(&blocks);) {
        const Fields *block = &blocks.item;
        if (field_is(block, "type", "thinking"))
            translation_add_reasoning(to, field_text(block, "thinking"));
        else if (field_is(block, "type", "tool_use"))
            translation_add_call(to, field_text(block, "id"), field_required_text(block, "name"),
                                 field_value(block, "input"));
        else if (!field_is(block, "type", "redacted_thinking"))
            add_block(translation_assistant(to), block);
    }
    translation_add_text(translation_assistant(to), text);
}

/* Text in a last message of the assistant's is the start of its reply. An empty one asks for nothing. */
static void read_prefill(Translation *to) {
    size_t last = json_array_size(to->messages) - 1;
    Fields message = {.object = json_array_get(to->messages, last)};
    if (!field_is(&message, "role", "assistant") || field_value(&message, "tool_calls")) return;
    if (json_array_size(field_value(&message, "content")))
        translation_set(to, "continue_final_message", json_true());
    else
        json_array_remove(to->messages, last);
}

static void read_history(Translation *to, const Fields *fields) {
    read_system(to, fields, "system");
    if (!json_array_size(field_value(fields, "messages")))
        field_mismatch(fields, "messages", "an array of at least one message");
    for (Items messages = items_of(fields, "messages"); items_next(&messages);) {
        const Fields *message = &messages.item;
        if (field_is(message, "role", "user"))
            read_user(to, message);
        else if (field_is(message, "role", "assistant"))
            read_assistant(to, message);
        else if (field_is(message, "role", "system"))
            read_system(to, message, "content");
        else
            field_mismatch(message, "role", "user, assistant or system");
    }
    read_prefill(to);
}

static void read_tools(Translation *to, const Fields *fields) {
    for (Items tools = items_of(fields, "tools"); items_next(&tools);) {
        const Fields *tool = &tools.item;
        json_t *schema = field_object(tool, "input_schema").object;
        if (!schema && field_value(tool, "type") && !field_is(tool, "type", "custom"))
            field_mismatch(tool, "type", "a tool with an input_schema, as this server has none of its own");
        translation_add_tool(to, field_required_text(tool, "name"), field_text(tool, "description"), schema,
                             field_bool(tool, "strict", false));
    }
    Fields choice = field_object(fields, "tool_choice");
    if (field_is(&choice, "type", "any"))
        translation_set(to, "tool_choice", json_string("required"));
    else if (field_is(&choice, "type", "tool"))
        translation_name_tool(to, field_required_text(&choice, "name"));
    else if (field_is(&choice, "type", "none"))
        translation_set(to, "tool_choice", json_string("none"));
    else if (choice.object && !field_is(&choice, "type", "auto"))
        field_mismatch(&choice, "type", "auto, any, tool or none");
    if (field_bool(&choice, "disable_parallel_tool_use", false))
        translation_set(to, "parallel_tool_calls", json_false());
}

/* Of the edits that shorten a context, templates know one: to drop the thinking of earlier turns, or not. */
static void read_kept_thinking(Translation *to, const Fields *fields) {
    Fields management = field_object(fields, "context_management");
    for (Items edits = items_of(&management, "edits"); items_next(&edits);) {
        Fields keep = {.object = field_value(&edits.item, "keep")};
        bool keeps_all = field_is(&edits.item, "keep", "all") || field_is(&keep, "type", "all");
        if (starts_with(field_value(&edits.item, "type"), "clear_thinking") && keeps_all)
            translation_set(to, "reasoning", json_pack("{ss}", "context", "all_turns"));
    }
}

static void read_thinking(Translation *to, const Fields *fields) {
    Fields thinking = field_object(fields, "thinking"), output = field_object(fields, "output_config");
    if (!field_is(&thinking, "type", "disabled"))
        translation_set(to, "reasoning_effort", json_incref(field_text(&output, "effort")));
    read_kept_thinking(to, fields);
}

static void read_format(Translation *to, const Fields *fields) {
    Fields output = field_object(fields, "output_config"), format = field_object(&output, "format");
    format.path = "output_config.format";
    if (!format.object) format = field_object(fields, "output_format");
    if (!format.object) return;
    if (!field_is(&format, "type", "json_schema")) field_mismatch(&format, "type", "json_schema");
    translation_set_schema(to, field_value(&format, "schema"));
}

static Translation translate_prompt(const Fields *fields) {
    Translation to = translation_begin(fields);
    read_history(&to, fields);
    read_tools(&to, fields);
    read_thinking(&to, fields);
    return to;
}

bool messages_read(Request *request, const Fields *fields) {
    static const char *const unsupported[] = {"mcp_servers", NULL};
    static const Renaming names[] = {{"stop", "stop_sequences"},
                                     {"thinking_token_budget", "thinking.budget_tokens"},
                                     {"reasoning_effort", "output_config.effort"},
                                     {"response_format", "output_config.format"},
                                     {0}};
    Translation to = translate_prompt(fields);
    if (!field_value(fields, "max_tokens")) field_mismatch(fields, "max_tokens", "an integer");
    translation_set(&to, "max_tokens", json_incref(field_value(fields, "max_tokens")));
    translation_set(&to, "stop", json_incref(field_value(fields, "stop_sequences")));
    read_format(&to, fields);
    fields_refuse_unsupported(fields, unsupported);
    request->may_skip_output = true; /* to warm the cache */
    bool ok = translation_read(&to, request, names);
    translation_free(&to);
    return ok;
}

/* A conversation that is too long for the context is counted too: that is when agents ask. */
bool messages_count_tokens(const ServerOptions *server, const Fields *fields, Buffer *out) {
    Translation to = translate_prompt(fields);
    Fields chat = translation_finish(&to);
    TokenList tokens = {0};
    bool ok = fields_ok(fields) && chat_prompt_encode(server, &chat, false, &tokens);
    if (ok) buffer_printf(out, "{\"input_tokens\":%zu}", tokens.count);
    free(tokens.ids);
    translation_free(&to);
    return ok;
}
