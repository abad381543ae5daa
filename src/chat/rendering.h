/* A rendered prompt, and its tokens. Only the template opens and ends turns: where a message spells a token
 * such as <|user|>, the model gets those characters in ordinary tokens (docs/dev/templates.md). */
#pragma once

#include "base/json.h"
#include "text/tokenizer.h"

/* A zeroed rendering is empty. */
typedef struct {
    Buffer text;
    uint8_t *trust; /* a Trust for each byte; trusted.h says who has more than none */
    json_t *tags;   /* of the template, from rendering_find_tags */

    /* The variable, with its value, that would have kept reasoning which this prompt leaves out; or NULL. */
    const char *would_keep_reasoning;
} Rendering;

/* Adds to the keys of `tags` whatever has the shape of a token in a template's text, such as <|user|>. */
void rendering_find_tags(json_t *tags, const char *text, size_t size);

/* As tokenizer_encode_with, but with a guard of its own. */
bool rendering_encode(const Rendering *rendering, const Tokenizer *tokenizer, EncodeOptions options,
                      TokenList *tokens, Error *error);
void rendering_free(Rendering *rendering);
