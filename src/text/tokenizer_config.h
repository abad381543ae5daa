/* What transformers makes of the files beside tokenizer.json.
 *
 * It does not always take tokenizer.json as written. The classes of Qwen2, Cohere and GPT-2 keep only the
 * vocabulary, the merges and the post-processor, and every class adds the tokens that the other files name.
 */
#pragma once

#include "base/json.h"

/* Rewrites `root`, the tree of tokenizer.json, into what transformers would run. Afterwards:
 * - "added_tokens" lists objects in the order in which they are added; a content may come again.
 * - "named_tokens" maps each role, such as "eos_token", to the content of an added token.
 * An empty `root` will do for a caller that wants only the roles. */
bool tokenizer_config_apply(json_t *root, const char *folder, Error *error);
