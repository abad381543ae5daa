/* Finds the text of chat templates, where transformers and vLLM look for it. */
#pragma once

#include "base/json.h"

/* An object that maps each template's name to {"text", "origin"}; it is empty if there is none. A lone
 * template is named "default", and so is the one that `override` gives. Either argument may be NULL. */
json_t *template_files_read(const char *folder, const char *override, Error *error);
