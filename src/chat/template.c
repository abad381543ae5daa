#include "chat/template.h"

#include <string.h>

#include "base/memory.h"
#include "chat/fallback.h"
#include "chat/switches.h"
#include "chat/template_files.h"
#include "chat/trusted.h"
#include "text/tokenizer_config.h"

enum { MAX_OTHER_ROLES = 16 };

typedef struct {
    JinjaTemplate *template; /* NULL if the checkpoint has none of this name */
    Dialect dialect;
    Switches switches;
} Variant;

struct ChatTemplate {
    Variant plain, tool_use;
    json_t *variables; /* the special tokens, then the default kwargs */
    json_t *tags;      /* for Rendering */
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

static void examine(ChatTemplate *chat, Variant *variant, const json_t *source) {
    Trial trial = {variant->template, json_string_value(source), .variables = chat->variables};
    trial_find_dialect(&trial, chat->format);
    variant->dialect = trial.dialect;
    variant->switches = switches_detect(&trial);

    Buffer sample = {0}; /* for the tokens that it puts together */
    trial_render_roles(&trial, &sample);
    if (!chat->tags) chat->tags = json_object();
    rendering_find_tags(chat->tags, trial.source, json_string_length(source));
    rendering_find_tags(chat->tags, buffer_text(&sample), sample.size);
    buffer_free(&sample);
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
    examine(chat, variant, text);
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
    chat->variables = json_copy(base->variables);
    chat->tags = json_copy(base->tags);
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
    json_decref(chat->tags);
    free(chat->origin);
    free(chat);
}

const char *chat_template_origin(const ChatTemplate *chat) { return chat->origin; }
const ThinkingMarkup *chat_template_thinking(const ChatTemplate *chat) { return chat->thinking; }
const CallMarkup *chat_template_calls(const ChatTemplate *chat) { return chat->calls; }

/* Many templates skip a message whose role they do not know. */
static bool check_roles(const ChatTemplate *chat, const Variant *variant, const json_t *messages,
                        Error *error) {
    const json_t *others[MAX_OTHER_ROLES];
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *role = json_object_get(json_array_get(messages, i), "role");
        bool is_known = conversation_standard_role(role);
        for (size_t j = 0; j < count; j++) is_known |= json_equal(role, others[j]);
        if (is_known) continue;
        Trial trial = {variant->template, .dialect = variant->dialect, .variables = chat->variables};
        if (count == MAX_OTHER_ROLES || !trial_shows_role(&trial, role))
            return error_set(error,
                             "messages[%zu].role: expected system, developer, user, assistant, tool or one "
                             "of at most %d other "
                             "roles that the chat template shows; found '%.40s'",
                             i, MAX_OTHER_ROLES, json_string_value(role));
        others[count++] = role;
    }
    return true;
}

static bool check_documents(const Variant *variant, const json_t *documents, Error *error) {
    return !documents || !variant->dialect.hides_documents ||
           error_set(error,
                     "documents: the chat template has no place for them; put their text in a message");
}

static json_t *request_variables(const ChatTemplate *chat, const Variant *variant,
                                 const Conversation *conversation, const PromptOptions *options) {
    json_t *variables = json_copy(chat->variables);
    switches_apply(variant->switches, options, variables);
    if (conversation->tools) json_object_set_new(variables, "tools", tools_shown(conversation->tools));
    if (conversation->documents) json_object_set(variables, "documents", conversation->documents);
    json_object_set_new(variables, "add_generation_prompt", json_boolean(options->add_generation_prompt));
    return variables;
}

/* To continue a message, transformers adds this to its text and cuts the prompt there. If the final space is
 * lost, the template trims, and would have trimmed the message's own white space too. */
static const char continue_mark[] = "CONTINUE_FINAL_MESSAGE_TAG ";

static bool cut_at_mark(Buffer *prompt, Error *error) {
    size_t length = strlen(continue_mark) - 1, end = prompt->size;
    while (end >= length && memcmp(prompt->data + end - length, continue_mark, length) != 0) end--;
    if (end < length)
        return error_set(error,
                         "continue_final_message: the chat template leaves out the last message's text");
    size_t kept = end - length;
    buffer_truncate(prompt, prompt->data[end] == ' ' ? kept : jinja_trimmed_size(prompt->data, kept));
    return true;
}

static json_t *spell_messages(const Variant *variant, const Conversation *conversation, const json_t *tools,
                              const PromptOptions *options) {
    Dialect dialect = variant->dialect;
    if (dialect.calls_as_text) dialect.calls_as_text = options->calls;
    bool hides_tools =
        conversation->tools && options->needs_tools && dialect.hides_tools[conversation->documents != NULL];
    json_t *messages = hides_tools ? fallback_add_tools(conversation->messages, tools, options->calls)
                                   : json_incref(conversation->messages);
    json_t *spelled =
        dialect_spell(dialect, messages, options->continue_final_message ? continue_mark : NULL);
    json_decref(messages);
    return spelled;
}

static bool render(const ChatTemplate *chat, const Variant *variant, const json_t *variables,
                   Rendering *prompt, Error *error) {
    TrustedList trusted = {0};
    trusted_add_all(&trusted, chat->variables, TRUST_FULL);
    trusted_add_messages(&trusted, json_object_get(variables, "messages"));
    prompt->trust = jinja_render_traced(variant->template, variables, trusted.strings, trusted.count,
                                        &prompt->text, error);
    prompt->tags = json_copy(chat->tags);
    prompt->would_keep_reasoning = switches_would_keep(variant->switches, variables);
    free(trusted.strings);
    return prompt->trust || error_wrap(error, "messages: the chat template failed");
}

bool chat_template_render(const ChatTemplate *chat, const Conversation *conversation,
                          const PromptOptions *options, Rendering *prompt, Error *error) {
    const Variant *variant = conversation->tools && chat->tool_use.template ? &chat->tool_use : &chat->plain;
    bool continues = options->continue_final_message;
    if (!variant->template)
        return error_set(error, "messages: this model has no default chat template; use /v1/completions, or "
                                "start the server with --chat-template");
    if (continues && options->add_generation_prompt)
        return error_set(error,
                         "continue_final_message: cannot be true unless add_generation_prompt is false");
    if (!check_kwargs(options->kwargs, "chat_template_kwargs", error) ||
        !check_documents(variant, conversation->documents, error) ||
        !check_roles(chat, variant, conversation->messages, error))
        return false;

    json_t *variables = request_variables(chat, variant, conversation, options);
    json_object_set_new(variables, "messages",
                        spell_messages(variant, conversation, json_object_get(variables, "tools"), options));
    bool ok = render(chat, variant, variables, prompt, error);
    json_decref(variables);
    return ok && (!continues || cut_at_mark(&prompt->text, error));
}
