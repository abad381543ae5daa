/* Renders small conversations, to learn what a template does with them. Private to src/chat. */
#pragma once

#include "chat/dialect.h"

typedef struct {
    const JinjaTemplate *template;
    const char *source;
    Dialect dialect;
    const json_t *variables; /* what every rendering gets, such as bos_token */
} Trial;

/* Pieces of a sample, which is the JSON of a Conversation's messages. */
#define SAYS(role, words)                                                                                    \
    "{\"role\": \"" role "\", \"content\": [{\"type\": \"text\", \"text\": \"" words "\"}]"
#define CALL(id, word)                                                                                       \
    "{\"id\": \"" id "\", \"type\": \"function\", \"function\": {\"name\": \"" word                          \
    "\", \"arguments\": {\"a\": \"" word "\"}}}"
#define CALLS(list) "{\"role\": \"assistant\", \"content\": [], \"tool_calls\": [" list "]}"
#define RESULT(id, words) SAYS("tool", words) ", \"tool_call_id\": \"" id "\"}"
#define QUESTION SAYS("user", "sample-first") "}"

/* Appends the prompt, and takes the reference to `extra`: an object of more variables, or NULL. */
bool trial_render(const Trial *trial, const char *sample, json_t *extra, Buffer *prompt);

/* Whether the prompt has "sample-first" and, after that, "sample-second". */
bool trial_shows(const Trial *trial, const char *sample);

/* Whether a question gets another prompt with the second variables than with the first, or is refused. It
 * takes the references to both objects. */
bool trial_differs(const Trial *trial, json_t *first, json_t *second);

/* Whether the source has this word as a string. */
bool trial_quotes(const Trial *trial, const char *word);

/* Fills in trial->dialect. */
void trial_find_dialect(Trial *trial, ContentFormat format);

/* Whether a message with this role, which is not a standard one, reaches the prompt. */
bool trial_shows_role(const Trial *trial, const json_t *role);

/* Appends the prompt of a conversation with every standard role, or of as many as the template takes. */
void trial_render_roles(const Trial *trial, Buffer *prompt);
