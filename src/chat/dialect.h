/* How one template wants its messages spelled, and the messages in that spelling. */
#pragma once

#include "chat/template.h"
#include "jinja/jinja.h"

typedef struct {
    bool parts;          /* content is a list of parts, not a string */
    bool tool_parts;     /* so is a tool's result */
    bool developer;      /* the role "developer" is known; otherwise it becomes "system" */
    bool late_system;    /* a system message is shown in its place; otherwise it joins the one before it */
    bool parallel_calls; /* a message may have several calls; otherwise each gets its own */
    bool plans;          /* the thinking before calls is read from `tool_plan` */
} Dialect;

/* `variables` holds what every rendering gets, such as bos_token. */
Dialect dialect_detect(const JinjaTemplate *template, const char *source, ContentFormat format,
                       const json_t *variables);

/* A new list from a Conversation's. `suffix`, unless NULL, is added to the text of the last message. */
json_t *dialect_spell(Dialect dialect, const json_t *messages, const char *suffix);
