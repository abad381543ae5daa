/* The reply of /tokenizer_info, made once at start-up. */
#pragma once

#include "base/json.h"
#include "text/tokenizer.h"

/* tokenizer_config.json, with each named token as plain text and the chat template that is in use.
 * `template_override` is --chat-template, or NULL. The caller releases the result. */
json_t *tokenizer_info_read(const Tokenizer *tokenizer, const char *folder, const char *template_override,
                            Error *error);
