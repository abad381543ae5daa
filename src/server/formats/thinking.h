/* The many spellings in which clients of Chat Completions turn thinking on and off, and limit it. */
#pragma once

#include "chat/template.h"
#include "server/fields.h"

/* Sets the options' thinking, reasoning_effort and keep_reasoning. */
void thinking_read(PromptOptions *options, const Fields *fields);

/* Whether the reply shows the thinking. */
bool thinking_is_included(const Fields *fields);

/* The budget that another server's spelling gives, if thinking is not turned off; or NULL. */
json_t *thinking_other_budget(const Fields *fields);
