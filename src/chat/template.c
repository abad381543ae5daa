#include "chat/template.h"

#include <string.h>

#include "base/memory.h"
#include "chat/dialect.h"
#include "chat/template_files.h"
#include "text/tokenizer_config.h"

typedef struct {
    JinjaTemplate *template; /* NULL if the checkpoint has none of this name */
    Dialect dialect;
} Variant;

struct ChatTemplate {
    Variant plain, tool_use;
    json_t *variables; /* the special tokens, then the default kwargs */
    ContentFormat format;
    char *origin;
    const ThinkingMarkup *thinking;
    const CallMarkup *calls;
};

/* Names that transformers or the request's own fields have taken. */
static bool check_kwargs(const json_t *kwargs, const char *field, Error *error) {
    static const char *const reserved[] = {"messages", "chat_template", "tokenize"};
    if (kwargs && !json_is_null(kwargs) && !json_is_object(kwargs))
        return error_set(error, "%s: expected an object, found %s", field, json_type_name(kwargs));
    for (size_t i = 0; i < COUNT_OF(reserved); i++)
        if (json_object_get(kwargs, reserved[i]))
            return error_set(error, "%s: '%s' cannot be set here", field, reserved[i]);
    return true;
}

static bool read_variables(ChatTemplate *chat, const ChatTemplateOptions *options, Error *error) {
    /* The roles of tokens come from the small files, so the tokenizer itself need not be loaded yet. */
    json_t *tokenizer = json_object(), *defaults = json_deep_copy(options->default_kwargs);
    bool ok = check_kwargs(defaults, "--default-chat-template-kwargs", error) &&
              (!options->folder || tokenizer_config_apply(tokenizer, options->folder, error));
    chat->variables = json_pack("{sn sn}", "tools", "documents");
    json_object_update(chat->variables, json_object_get(tokenizer, "named_tokens"));
    json_object_update(chat->variables, defaults);
    json_decref(tokenizer);
    json_decref(defaults);
    return ok;
}

static bool compile(ChatTemplate *chat, Variant *variant, const json_t *file, Error *error) {
    if (!file) return true;
    const json_t *text = json_object_get(file, "text");
    const char *origin = json_string_value(json_object_get(file, "origin"));
    variant->template = jinja_compile(json_string_value(text), json_string_length(text), error);
    if (!variant->template) {
        Error cause = *error;
        if (!origin) return error_wrap(error, "chat_template");
        return error_set(error,
                         "the chat template in %s, %s; repair it, or give another with --chat-template",
                         origin, cause.message);
    }
    variant->dialect =
        dialect_detect(variant->template, json_string_value(text), chat->format, chat->variables);
    if (!chat->origin && origin) chat->origin = xstrdup(origin);
    if (!chat->thinking) chat->thinking = thinking_markup_suggest(json_string_value(text));
    if (!chat->calls) chat->calls = call_markup_suggest(json_string_value(text));
    return true;
}

ChatTemplate *chat_template_open(const ChatTemplateOptions *options, Error *error) {
    ChatTemplate *chat = xcalloc(1, sizeof *chat);
    chat->format = options->content_format;
    json_t *files = template_files_read(options->folder, options->override, error);
    bool ok = files && read_variables(chat, options, error) &&
              compile(chat, &chat->plain, json_object_get(files, "default"), error) &&
              compile(chat, &chat->tool_use, json_object_get(files, "tool_use"), error);
    json_decref(files);
    if (ok) return chat;
    chat_template_close(chat);
    return NULL;
}

ChatTemplate *chat_template_derive(const ChatTemplate *base, json_t *text, Error *error) {
    ChatTemplate *chat = xcalloc(1, sizeof *chat);
    chat->format = base->format;
    chat->variables = json_incref(base->variables);
    json_t *file = json_pack("{sO}", "text", text);
    bool ok = compile(chat, &chat->plain, file, error);
    json_decref(file);
    if (ok) return chat;
    chat_template_close(chat);
    return NULL;
}

void chat_template_close(ChatTemplate *chat) {
    if (!chat) return;
    jinja_free(chat->plain.template);
    jinja_free(chat->tool_use.template);
    json_decref(chat->variables);
    free(chat->origin);
    free(chat);
}

const char *chat_template_origin(const ChatTemplate *chat) { return chat->origin; }
const ThinkingMarkup *chat_template_thinking(const ChatTemplate *chat) { return chat->thinking; }
const CallMarkup *chat_template_calls(const ChatTemplate *chat) { return chat->calls; }

/* `strict` is for the server, and would only cost tokens. */
static json_t *shown_tools(json_t *tools) {
    json_t *shown = json_copy(tools);
    for (size_t i = 0; i < json_array_size(tools); i++) {
        json_t *function = json_object_get(json_array_get(tools, i), "function");
        if (!tool_is_strict(function)) continue;
        function = json_copy(function);
        json_object_del(function, "strict");
        json_array_set_new(shown, i, json_pack("{ss so}", "type", "function", "function", function));
    }
    return shown;
}

static json_t *request_variables(const ChatTemplate *chat, const Conversation *conversation,
                                 const PromptOptions *options) {
    json_t *variables = json_copy(chat->variables);
    const char *effort = options->reasoning_effort;
    if (effort) json_object_set_new(variables, "enable_thinking", json_boolean(strcmp(effort, "none") != 0));
    json_object_update(variables, (json_t *)options->kwargs);
    if (effort) json_object_set_new(variables, "reasoning_effort", json_string(effort));
    if (conversation->tools) json_object_set_new(variables, "tools", shown_tools(conversation->tools));
    if (conversation->documents) json_object_set(variables, "documents", conversation->documents);
    json_object_set_new(variables, "add_generation_prompt", json_boolean(options->add_generation_prompt));
    return variables;
}

/* To continue a message, transformers adds this to its text and cuts the prompt there. If the final space is
 * lost, the template trims, and would have trimmed the message's own white space too. */
static const char continue_mark[] = "CONTINUE_FINAL_MESSAGE_TAG ";

static bool cut_at_mark(Buffer *prompt, size_t start, Error *error) {
    size_t length = strlen(continue_mark) - 1, end = prompt->size;
    while (end >= start + length && memcmp(prompt->data + end - length, continue_mark, length) != 0) end--;
    if (end < start + length) {
        buffer_truncate(prompt, start);
        return error_set(error,
                         "continue_final_message: the chat template leaves out the last message's text");
    }
    size_t kept = end - length;
    if (prompt->data[end] != ' ') kept = start + jinja_trimmed_size(prompt->data + start, kept - start);
    buffer_truncate(prompt, kept);
    return true;
}

bool chat_template_render(const ChatTemplate *chat, const Conversation *conversation,
                          const PromptOptions *options, Buffer *prompt, Error *error) {
    const Variant *variant = conversation->tools && chat->tool_use.template ? &chat->tool_use : &chat->plain;
    bool continues = options->continue_final_message;
    if (!variant->template)
        return error_set(error, "messages: this model has no default chat template; use /v1/completions, or "
                                "start the server with --chat-template");
    if (continues && options->add_generation_prompt)
        return error_set(error,
                         "continue_final_message: cannot be true unless add_generation_prompt is false");
    if (!check_kwargs(options->kwargs, "chat_template_kwargs", error)) return false;

    json_t *variables = request_variables(chat, conversation, options);
    json_object_set_new(
        variables, "messages",
        dialect_spell(variant->dialect, conversation->messages, continues ? continue_mark : NULL));
    size_t start = prompt->size;
    bool ok = jinja_render(variant->template, variables, prompt, error) ||
              error_wrap(error, "messages: the chat template failed");
    json_decref(variables);
    return ok && (!continues || cut_at_mark(prompt, start, error));
}
