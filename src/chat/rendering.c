#include "chat/rendering.h"

#include <stdlib.h>
#include <string.h>

#include "chat/markup.h"
#include "jinja/jinja.h"

enum { MAX_TAG_BYTES = 64 };

void rendering_find_tags(json_t *tags, const char *text, size_t size) {
    for (size_t at = 0; at < size; at++) {
        if (text[at] != '<' && text[at] != '[') continue;
        size_t left = size - at < MAX_TAG_BYTES ? size - at : MAX_TAG_BYTES;
        const char *end = memchr(text + at, text[at] == '<' ? '>' : ']', left);
        if (end) json_object_setn_new_nocheck(tags, text + at, (size_t)(end + 1 - text) - at, json_null());
    }
}

typedef struct {
    const Rendering *rendering;
    const Tokenizer *tokenizer;
} Judge;

/* No file says which tokens delimit turns, so they are taken to be the special ones and those that the
 * template writes. A token without brackets, such as GLM's /nothink, is a word for users to type. The marks
 * of thinking and calls delimit no turn: a system prompt may teach them, and an assistant's message may hold
 * them. */
static Trust needed_trust(const Judge *judge, int32_t id) {
    size_t size;
    const char *text = tokenizer_token_bytes(judge->tokenizer, id, &size);
    bool is_special = tokenizer_is_special(judge->tokenizer, id);
    if (!memchr(text, '<', size) && !memchr(text, '[', size)) return TRUST_NONE;
    if (markup_is_mark(text, size)) return is_special ? TRUST_SOME : TRUST_NONE;
    if (markup_is_result_tag(text, size)) return TRUST_MORE;
    return is_special || json_object_getn(judge->rendering->tags, text, size) ? TRUST_FULL : TRUST_NONE;
}

static bool allows(const void *judge, int32_t id, uint8_t trust) {
    return trust == TRUST_FULL || trust >= needed_trust(judge, id);
}

bool rendering_encode(const Rendering *rendering, const Tokenizer *tokenizer, EncodeOptions options,
                      TokenList *tokens, Error *error) {
    TokenGuard guard = {rendering->trust, allows, &(Judge){rendering, tokenizer}};
    options.guard = &guard;
    return tokenizer_encode_with(tokenizer, buffer_text(&rendering->text), rendering->text.size, options,
                                 tokens, error);
}

void rendering_free(Rendering *rendering) {
    buffer_free(&rendering->text);
    free(rendering->trust);
    json_decref(rendering->tags);
    *rendering = (Rendering){0};
}
