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
    bool unique_ids;     /* a result is left out unless its id is new */

    /* For what the template has no place for, and would leave out. */
    bool system_as_user, results_as_user;
    bool hides_text_beside_calls;
    const CallMarkup *calls_as_text; /* or NULL */
    bool hides_tools[2];             /* without documents, and with them */
    bool hides_documents;
} Dialect;

/* A new list from a Conversation's. `suffix`, unless NULL, is added to the text of the last message. */
json_t *dialect_spell(Dialect dialect, const json_t *messages, const char *suffix);
