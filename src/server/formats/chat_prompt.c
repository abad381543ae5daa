#include "server/formats/chat_prompt.h"

#include "chat/template.h"

bool chat_prompt_read(const ServerOptions *server, const Fields *fields, bool without_tools,
                      Conversation *conversation, Buffer *prompt) {
    *conversation = (Conversation){0};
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
        .reasoning_effort = field_string(fields, "reasoning_effort"),
    };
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

bool chat_prompt_render(const ServerOptions *server, const Fields *fields, bool without_tools,
                        Buffer *prompt) {
    Conversation conversation;
    bool ok = chat_prompt_read(server, fields, without_tools, &conversation, prompt);
    conversation_free(&conversation);
    return ok;
}
