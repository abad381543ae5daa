/* Which strings among a template's variables may spell more than text: see rendering.h. */
#pragma once

#include "jinja/jinja.h"

/* A zeroed list is empty. The owner frees `strings`, and keeps the JSON alive. */
typedef struct {
    TrustedString *strings;
    size_t count, capacity;
} TrustedList;

/* Adds every string in `value`, at any depth. */
void trusted_add_all(TrustedList *list, const json_t *value, Trust trust);

/* Of messages as a template gets them: the roles fully, what the assistant wrote for marks, and a
 * result that the client wrapped itself for its tags too. */
void trusted_add_messages(TrustedList *list, const json_t *messages);
