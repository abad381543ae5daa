#include "server/formats/chat_prompt.h"

#include "server/formats/items.h"
#include "server/formats/thinking.h"

const CallMarkup *chat_prompt_calls(const ServerOptions *server) {
    const CallMarkup *taught = server->chat_template ? chat_template_calls(server->chat_template) : NULL;
    return server->calls ? server->calls : taught ? taught : call_markup_default();
}

bool chat_prompt_read(const ServerOptions *server, const Fields *fields, Conversation *conversation,
                      Rendering *prompt) {
    *conversation = (Conversation){0};
    *prompt = (Rendering){0};
    if (!server->tokenizer || !server->chat_template)
        return refuse_field(fields->refusal, "messages",
                            "this server has no tokenizer; send token ids to /v1/completions");
    json_t *own_text = field_string(fields, "chat_template") ? field_value(fields, "chat_template") : NULL;
    if (own_text && !server->trust_request_template)
        return refuse_field(
            fields->refusal, "chat_template",
            "a request may bring its own only to a server with --trust-request-chat-template");
    PromptOptions options = {
        .add_generation_prompt = field_bool(fields, "add_generation_prompt", true),
        .continue_final_message = field_bool(fields, "continue_final_message", false),
        .kwargs = field_object(fields, "chat_template_kwargs").object,
        .needs_tools = !field_is(fields, "tool_choice", "none"),
        .calls = chat_prompt_calls(server),
    };
    thinking_read(&options, fields);
    bool without_tools = server->exclude_tools_when_none && !options.needs_tools;
    /* The two exclude each other, so continuing turns off a generation prompt that was only the default. */
    if (options.continue_final_message && !field_value(fields, "add_generation_prompt"))
        options.add_generation_prompt = false;
    if (!fields_ok(fields)) return false;

    Error error;
    ChatTemplate *own = own_text ? chat_template_derive(server->chat_template, own_text, &error) : NULL;
    bool ok = (own || !own_text) &&
              conversation_read(conversation, field_value(fields, "messages"),
                                without_tools ? NULL : field_value(fields, "tools"),
                                field_value(fields, "documents"), &error) &&
              chat_template_render(own ? own : server->chat_template, conversation, &options, prompt, &error);
    chat_template_close(own);
    if (!ok) refusal_adopt(fields->refusal, &error);
    return ok;
}

bool chat_prompt_encode(const ServerOptions *server, const Fields *fields, bool add_special_tokens,
                        TokenList *tokens) {
    Conversation conversation;
    Rendering prompt;
    Error error;
    EncodeOptions options = {.add_special_tokens = add_special_tokens};
    bool ok = chat_prompt_read(server, fields, &conversation, &prompt) &&
              (rendering_encode(&prompt, server->tokenizer, options, tokens, &error) ||
               refuse_field(fields->refusal, "messages", "%s", error.message));
    conversation_free(&conversation);
    rendering_free(&prompt);
    return ok;
}
