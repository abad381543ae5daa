/* A checkpoint's chat templates, and the prompt that they make of a conversation. An open ChatTemplate never
 * changes, so any number of threads may render at once. */
#pragma once

#include "base/buffer.h"
#include "chat/conversation.h"
#include "chat/markup.h"
#include "chat/rendering.h"

typedef struct ChatTemplate ChatTemplate;

/* How a message's content reaches the template: as one string, or as OpenAI's list of parts. Auto gives the
 * list to templates that loop over it. */
typedef enum { CONTENT_FORMAT_AUTO, CONTENT_FORMAT_STRING, CONTENT_FORMAT_OPENAI } ContentFormat;

typedef struct {
    const char *folder;           /* holds the tokenizer's files; NULL if there is none */
    const char *override;         /* --chat-template: a path, the text itself or a template's name; or NULL */
    ContentFormat content_format; /* --chat-template-content-format */
    const json_t *default_kwargs; /* --default-chat-template-kwargs: an object, which is copied; or NULL */
} ChatTemplateOptions;

/* A checkpoint without a template opens all the same, since it can serve completions; rendering then fails
 * with advice. A template that does not compile is an error. */
ChatTemplate *chat_template_open(const ChatTemplateOptions *options, Error *error);

/* A request's own template, with the settings of `base`. The text is never taken for a path. */
ChatTemplate *chat_template_derive(const ChatTemplate *base, json_t *text, Error *error);
void chat_template_close(ChatTemplate *chat);

/* Where the template came from, for the start-up log; NULL if there is none. */
const char *chat_template_origin(const ChatTemplate *chat);

/* The markup that the template teaches the model, or NULL. */
const ThinkingMarkup *chat_template_thinking(const ChatTemplate *chat);
const CallMarkup *chat_template_calls(const ChatTemplate *chat);

typedef enum { WISH_NONE, WISH_NO, WISH_YES } Wish;

/* What a request asks of the template. */
typedef struct {
    bool add_generation_prompt, continue_final_message;
    const json_t *kwargs;         /* chat_template_kwargs; NULL and JSON null mean absent */
    const char *reasoning_effort; /* or NULL */
    Wish thinking;                /* without one, the effort decides: "none" turns it off */
    Wish keep_reasoning;          /* of the turns before the user's last message */
    bool needs_tools;             /* the model may call them, so it must see them */
    const CallMarkup *calls;      /* in which it is to call them, if the template does not say */
} PromptOptions;

/* Fills the empty `prompt`, which the caller frees after a failure too. Every failure is the request's (a
 * 400), and the message starts with a field's path and a colon. */
bool chat_template_render(const ChatTemplate *chat, const Conversation *conversation,
                          const PromptOptions *options, Rendering *prompt, Error *error);
